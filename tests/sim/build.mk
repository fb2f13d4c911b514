# The simulator. It links the real library and hosts, but has its own libevent, streams, dial and
# acceptor, and stands in for each function of which it defines a __wrap_.
# SIM_FLAGS passes options on, such as --seed 17 --verbose.

SIM_SOURCES := $(wildcard tests/sim/*.c tests/sim/*/*.c) server/saves.c server/notify.c \
	$(addprefix server/cluster/,copy.c directories.c errands.c inquiries.c node.c peers.c slots.c steward.c)
SIM_WRAPS = $$(nm $(filter %.o,$^) | sed -n 's/.* T __wrap_/-Wl,--wrap=/p')
SIM_FLAGS ?= --count $(if $(SANITIZE),200,1000)
# A seed must take the same course each time.
SIM_REPEATED := --replicas --count 3 --verbose

$(BUILD)/tests/sim: $(call objects,$(SIM_SOURCES)) $(LIB_INTERNAL) $(COMMON)
	@mkdir -p $(@D)
	$(LINK) -o $@ $^ $(filter-out -levent_core,$(CORE_LIBS)) $(SIM_WRAPS)

test-programs: $(BUILD)/tests/sim

.PHONY: test-sim
test-sim: $(BUILD)/tests/sim
	$< $(SIM_FLAGS)
	test "$$($< $(SIM_REPEATED) 2>&1 | cksum)" = "$$($< $(SIM_REPEATED) 2>&1 | cksum)"

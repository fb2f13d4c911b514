# Criterion tests: every file of tests/unit goes into one program, and of tests/system into another.
# TEST_FLAGS passes options on, such as --filter='round/*'.

# The environment that deploy/install-deps makes.
PYTHON ?= $(shell deploy/install-deps --where)/python/bin/python

TEST_SUPPORT := $(call objects,$(wildcard tests/support/*.c))
$(BUILD)/obj/tests/%.o: EXTRA_CPPFLAGS += -DBUILD_DIR='"$(abspath $(BUILD))"' \
	-DSOURCE_DIR='"$(CURDIR)"'

# Other parts add the archives and libraries that their tests need. The wrappers are in
# tests/support/main.c.
TEST_LINK = @mkdir -p $(@D) && $(LINK) -o $@ $(filter %.o,$^) -Wl,--start-group \
	$(filter %.a,$^) -Wl,--end-group $(TEST_LIBS) -lcriterion $(CORE_LIBS) \
	-Wl,--wrap=criterion_internal_test_setup,--wrap=criterion_internal_test_teardown

$(BUILD)/tests/unit: $(call objects,$(wildcard tests/unit/*.c)) $(TEST_SUPPORT) $(LIB_INTERNAL) $(COMMON)
	$(TEST_LINK)

$(BUILD)/tests/system: $(call objects,$(wildcard tests/system/*.c)) $(TEST_SUPPORT) $(LIB_INTERNAL) $(COMMON)
	$(TEST_LINK)

.PHONY: test test-unit test-system

# A second make does the work, so that it sees what the first has installed.
test:
	deploy/install-deps build test
	$(MAKE) $(PARALLEL) all test-programs release-peer
	$(MAKE) -j1 test-canary test-unit test-system test-fuzz test-sim test-python

.PHONY: test-programs
test-programs: $(BUILD)/tests/unit $(BUILD)/tests/system $(BUILD)/tests/canary

test-unit: $(BUILD)/tests/unit
	timeout 600 $< $(TEST_FLAGS)

# Loopback means shared memory, so what depends on the transport runs once more.
test-system: $(BUILD)/tests/system all
	timeout 900 $< $(TEST_FLAGS)
	$(if $(TEST_FLAGS),,TEST_OVER_TCP=1 timeout 900 $< --filter='@(security|losses|rounds)/*')

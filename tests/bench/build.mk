# make bench compares gradkv with its peers. BENCH_FLAGS passes options on; try --help.

BENCH := $(BUILD)/tests/bench
bench_objects = $(call objects,$(patsubst %,tests/bench/%.c,trial $(1)))
BENCH_LINK = @mkdir -p $(@D) && $(LINK) -o $@ $^

# Debian calls it mpicc.openmpi, and its mpicc may be MPICH's.
MPICC ?= $(shell command -v mpicc.openmpi || command -v mpicc)
MPI_CPPFLAGS = $(addprefix -isystem ,$(shell $(MPICC) --showme:incdirs))

# The baselines get all that this CPU has.
$(call objects,tests/bench/bare.c tests/bench/bare_memory.c): EXTRA_CFLAGS += -O3 -march=native
$(call objects,tests/bench/mpi.c): EXTRA_CPPFLAGS += $(MPI_CPPFLAGS)

$(BENCH)/bare: $(call bench_objects,bare bare_link)
	$(BENCH_LINK) -lssl -lcrypto

$(BENCH)/bare_memory: $(call bench_objects,bare_memory)
	$(BENCH_LINK)

$(BENCH)/delay: $(call bench_objects,delay)
	$(BENCH_LINK)

$(BENCH)/mpi: $(call bench_objects,mpi)
	$(BENCH_LINK) $(shell $(MPICC) --showme:link)

$(BENCH)/redis: $(call bench_objects,redis) $(call objects,client/cli/bench/skew.c) $(COMMON)
	$(BENCH_LINK) -lhiredis $(CORE_LIBS)

BENCH_WORKERS := $(addprefix $(BENCH)/,scenario crowd metered)
$(BENCH_WORKERS): $(BENCH)/%: $(call bench_objects) $(BUILD)/obj/tests/bench/%.o \
		$(BUILD)/lib/libgradkv.a
	$(BENCH_LINK) $(CORE_LIBS)

# The release with this tree's scenarios, laid out as a build directory. It may have no history.
.PHONY: bench-release
bench-release: OLD := $(BUILD)/release-optimized
bench-release: release-peer-optimized $(call bench_objects)
	@mkdir -p $(OLD)/tests/bench
	test -e $(OLD)/no-history || $(LINK) -I$(OLD)/source/include $(ALL_CPPFLAGS) $(ALL_CFLAGS) \
		-o $(OLD)/tests/bench/scenario tests/bench/scenario.c $(filter %.o,$^) \
		$(OLD)/lib/libgradkv.a $(CORE_LIBS)

.PHONY: bench bench-programs
bench-programs: $(addprefix $(BENCH)/,bare bare_memory delay) $(BENCH_WORKERS) \
	$(if $(MPICC),$(BENCH)/mpi) $(if $(shell pkg-config --exists hiredis && echo yes),$(BENCH)/redis)

# A peer that could not be installed is reported as skipped.
bench:
	deploy/install-deps build
	-deploy/install-deps bench
	-deploy/install-deps frameworks
	$(MAKE) $(PARALLEL) all python bench-programs bench-release
	PYTHONPATH=tests $(PYTHON) -m bench --build $(BUILD) $(BENCH_FLAGS)

# make fuzz [FUZZ_SECONDS=300] [FUZZ_TARGETS="shard worker"] runs libFuzzer, which needs clang.

FUZZ_OBJECTS := $(call objects,tests/fuzz/target.c $(wildcard tests/fuzz/*/*.c))
FUZZ_ARCHIVES := $(CLI_INTERNAL) $(SERVER_INTERNAL) $(LIB_INTERNAL) $(COMMON)

$(BUILD)/tests/fuzzer: $(call objects,tests/fuzz/fuzzer.c) $(FUZZ_OBJECTS) $(FUZZ_ARCHIVES)
	@mkdir -p $(@D)
	$(LINK) -fsanitize=fuzzer -o $@ $^ $(TEST_LIBS) $(CORE_LIBS) -Wl,--wrap=fsync

# test-fuzz needs no libFuzzer. It replays inputs, and fails allocations through these wrappers.
WRAPPED := fsync malloc calloc realloc aligned_alloc strdup pool_take pool_alloc slice_new slice_copy
$(BUILD)/tests/fuzz: $(call objects,tests/fuzz/replay.c tests/fuzz/allocations.c) $(FUZZ_OBJECTS) \
		$(TEST_SUPPORT) $(FUZZ_ARCHIVES)
	$(TEST_LINK) $(WRAPPED:%=-Wl,--wrap=%)

test-programs: $(BUILD)/tests/fuzz

.PHONY: test-fuzz
test-fuzz: $(BUILD)/tests/fuzz
	timeout 600 $< $(TEST_FLAGS)

FUZZ_SECONDS ?= 300

# A loop over an empty array adds 0 to NULL, which compilers allow, but clang before 20 reports.
.PHONY: fuzzer fuzz
fuzzer:
	$(MAKE) $(PARALLEL) CC=clang BUILD=$(BUILD)/fuzz SANITIZE=address,undefined \
		CFLAGS='-O1 -g -fsanitize=fuzzer-no-link -fno-sanitize=pointer-overflow' \
		$(BUILD)/fuzz/tests/fuzzer

fuzz: fuzzer
	tests/fuzz/run $(BUILD)/fuzz $(FUZZ_SECONDS) $(FUZZ_TARGETS)

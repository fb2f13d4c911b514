# Criterion cannot run under ThreadSanitizer, so `make SANITIZE=thread test-races` drives the real
# programs instead.

$(BUILD)/tests/threads: $(call objects,tests/races/threads.c) $(BUILD)/lib/libgradkv.a
	@mkdir -p $(@D)
	$(LINK) -o $@ $^ $(CORE_LIBS)

test-programs: $(BUILD)/tests/threads

.PHONY: test-races
test-races: $(BUILD)/tests/threads all
	timeout 600 tests/races/run $(BUILD)

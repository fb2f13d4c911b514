# The checks of each instruction set against the scalar one. The unit tests run them natively.
# test-aarch64 runs them under emulation, and requires the same digest of results as on this CPU.

TWINS := $(call objects,tests/twins/twins.c tests/twins/sample.c)
$(BUILD)/tests/unit: $(TWINS)

# Without the rest of common/, which needs libraries that a cross compiler lacks.
$(BUILD)/tests/twins: $(call objects,tests/twins/main.c) $(TWINS) $(VECTOR_OBJECTS) \
		$(call objects,$(filter-out %/lossless.c %/delta.c, \
		$(wildcard common/math/*.c common/codec/*.c)))
	@mkdir -p $(@D)
	$(LINK) -o $@ $^ -lm

AARCH64_CC ?= aarch64-linux-gnu-gcc
AARCH64_RUN ?= qemu-aarch64

.PHONY: test-aarch64
test-aarch64: $(BUILD)/tests/twins
	$(MAKE) BUILD=$(BUILD)/aarch64 CC=$(AARCH64_CC) SANITIZE= LDFLAGS=-static \
		$(BUILD)/aarch64/tests/twins
	digest=$$($<) && timeout 300 $(AARCH64_RUN) $(BUILD)/aarch64/tests/twins neon "$$digest"

# The files that include math/vector.h are compiled as they stand, which gives the scalar loops, and
# once more for each instruction set of the target.

VECTOR_SOURCES := $(addprefix common/math/,loops.c reduce.c update_f32.c) \
	$(addprefix common/codec/,changes.c feedback.c int4.c int8.c onebit.c topk.c twobit.c)

ISAS_x86_64 := avx2 avx512
ISAS_aarch64 := neon
ISAS := $(ISAS_$(firstword $(subst -, ,$(shell $(CC) -dumpmachine))))

ISA_FLAGS_avx2 := -DVECTOR_AVX2 -mavx2 -mf16c
ISA_FLAGS_avx512 := -DVECTOR_AVX512 -mavx512f -mavx512bw -mavx512dq -mavx512vl
ISA_FLAGS_neon := -DVECTOR_NEON

define isa_rule
$$(BUILD)/obj/%.$(1).o: %.c
	@mkdir -p $$(@D)
	$$(CC) $$(ALL_CPPFLAGS) $$(ALL_CFLAGS) $$(ISA_FLAGS_$(1)) -MMD -MP -c $$< -o $$@
endef
$(foreach isa,$(ISAS),$(eval $(call isa_rule,$(isa))))

VECTOR_OBJECTS := $(foreach isa,$(ISAS),$(VECTOR_SOURCES:%.c=$(BUILD)/obj/%.$(isa).o))
COMMON_OBJECTS += $(VECTOR_OBJECTS)
$(COMMON): $(VECTOR_OBJECTS)

# So that a square root is one instruction, and the compiler vectorizes the sorting of byte planes.
$(BUILD)/obj/common/math/%.o: EXTRA_CFLAGS += -fno-math-errno
$(BUILD)/obj/common/codec/lossless.o: EXTRA_CFLAGS += -ftree-vectorize

# make            build the daemon, the CLI, the library and the examples into build/
# make demo       install what is missing, then train a model in both modes
# make test       install what is missing, then run the tests
#
# BUILD=dir picks the build directory, SANITIZE=address,undefined or thread a sanitizer, and
# WERROR=1 makes warnings errors. Each part of the tree adds its rules in a build.mk.

BUILD ?= build
CFLAGS ?= -O2 -g
VERSION := $(shell sed -n 's/^.define GKV_VERSION "\(.*\)"/\1/p' include/gradkv.h)

WARNINGS := -Wall -Wextra -Wshadow -Wstrict-prototypes -Wmissing-prototypes -Wvla -Wformat=2 \
	-Wno-missing-field-initializers $(if $(WERROR),-Werror)
# Messages are cut to fit on purpose, which only GCC objects to.
WARNINGS += $(if $(findstring clang,$(shell $(CC) --version)),,-Wno-format-truncation)
SANITIZER := $(if $(SANITIZE),-fsanitize=$(SANITIZE) -fno-sanitize-recover=all -fno-omit-frame-pointer)

# Without contraction into FMA, sums have the same bits on every CPU.
ALL_CFLAGS = -std=c11 -fPIC -fno-semantic-interposition -ffp-contract=off -pthread $(WARNINGS) \
	$(SANITIZER) $(CFLAGS) $(EXTRA_CFLAGS)
ALL_CPPFLAGS = -D_GNU_SOURCE -Iinclude -Icommon -I. $(CPPFLAGS) $(EXTRA_CPPFLAGS)
LINK = $(CC) -pthread $(SANITIZER) $(CFLAGS) $(LDFLAGS)
CORE_LIBS := -levent_core -lssl -lcrypto -lzstd -lm

# For a make that this one starts: all cores, unless the user has chosen.
PARALLEL = $(if $(filter -j%,$(MAKEFLAGS)),,-j$(shell nproc))

objects = $(patsubst %.c,$(BUILD)/obj/%.o,$(1))

.PHONY: all clean
.DELETE_ON_ERROR:
.SECONDARY:
all:

$(BUILD)/obj/%.o: %.c
	@mkdir -p $(@D)
	$(CC) $(ALL_CPPFLAGS) $(ALL_CFLAGS) -MMD -MP -c $< -o $@

# Everything in common/, for the daemon, the CLI and the tests to link what they use.
COMMON_OBJECTS := $(call objects,$(wildcard common/*/*.c))
COMMON := $(BUILD)/obj/libcommon.a
$(COMMON): $(COMMON_OBJECTS)
	rm -f $@ && $(AR) rcs $@ $^

clean:
	rm -rf $(BUILD)

include $(wildcard common/*/build.mk server/build.mk client/*/build.mk tests/build.mk \
	tests/*/build.mk deploy/build.mk)
-include $(shell find $(BUILD)/obj -name '*.d' 2>/dev/null)

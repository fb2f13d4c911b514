CLI_LIBS := -ljansson -lzip -ldl
CLI_MAIN := $(call objects,client/cli/main.c)

# All of the CLI but main(), which the unit tests link too.
CLI_INTERNAL := $(BUILD)/obj/libcli.a
$(CLI_INTERNAL): $(filter-out $(CLI_MAIN),$(call objects,$(wildcard client/cli/*.c client/cli/*/*.c)))
	rm -f $@ && $(AR) rcs $@ $^

all: $(BUILD)/bin/gradkv

# The library's build.mk is read after this one, so its variable is expanded late.
.SECONDEXPANSION:
$(BUILD)/bin/gradkv: $(CLI_MAIN) $(CLI_INTERNAL) $$(LIB_INTERNAL) $(COMMON)
	@mkdir -p $(@D)
	$(LINK) -o $@ $^ $(CLI_LIBS) $(CORE_LIBS)

$(BUILD)/tests/unit: $(CLI_INTERNAL)
TEST_LIBS += $(CLI_LIBS)

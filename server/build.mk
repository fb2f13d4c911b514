SERVER_LIBS := -levent_extra -levent_openssl -ljansson -linih -ldl
SERVER_MAIN := $(call objects,server/main.c)

# All of the daemon but main(), which the tests link too.
SERVER_INTERNAL := $(BUILD)/obj/libserver.a
$(SERVER_INTERNAL): $(filter-out $(SERVER_MAIN),$(call objects,$(wildcard server/*.c server/*/*.c)))
	rm -f $@ && $(AR) rcs $@ $^

all: $(BUILD)/bin/gradkvd

$(BUILD)/bin/gradkvd: $(SERVER_MAIN) $(SERVER_INTERNAL) $(COMMON)
	@mkdir -p $(@D)
	$(LINK) -o $@ $^ $(SERVER_LIBS) $(CORE_LIBS)

$(BUILD)/tests/unit $(BUILD)/tests/system: $(SERVER_INTERNAL)
TEST_LIBS += $(SERVER_LIBS)

# Criterion tests: every file of tests/unit goes into one program, and of tests/system into another.
# TEST_FLAGS passes options on, such as --filter='round/*'.

TEST_SUPPORT := $(call objects,$(wildcard tests/support/*.c))
$(BUILD)/obj/tests/%.o: EXTRA_CPPFLAGS += -DBUILD_DIR='"$(abspath $(BUILD))"' \
	-DSOURCE_DIR='"$(CURDIR)"'

# Other parts add the archives and libraries that their tests need.
TEST_LINK = @mkdir -p $(@D) && $(LINK) -o $@ $(filter %.o,$^) -Wl,--start-group \
	$(filter %.a,$^) -Wl,--end-group $(TEST_LIBS) -lcriterion $(CORE_LIBS)

$(BUILD)/tests/unit: $(call objects,$(wildcard tests/unit/*.c)) $(TEST_SUPPORT) $(LIB_INTERNAL) $(COMMON)
	$(TEST_LINK)

$(BUILD)/tests/system: $(call objects,$(wildcard tests/system/*.c)) $(TEST_SUPPORT) $(LIB_INTERNAL) $(COMMON)
	$(TEST_LINK)

.PHONY: test-unit test-system
test-unit: $(BUILD)/tests/unit
	timeout 600 $< $(TEST_FLAGS)

test-system: $(BUILD)/tests/system all
	timeout 900 $< $(TEST_FLAGS)

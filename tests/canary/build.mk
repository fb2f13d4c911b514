$(BUILD)/tests/canary: $(call objects,tests/canary/canary.c) $(TEST_SUPPORT)
	$(TEST_LINK)

.PHONY: test-canary
test-canary: $(BUILD)/tests/canary
	tests/canary/check $< faulty $(if $(findstring address,$(SANITIZE)),sanitized)

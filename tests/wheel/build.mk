# make test-wheel. TEST_FLAGS passes options on to pytest.

.PHONY: test-wheel
test-wheel: wheel
	deploy/install-deps test-wheel
	BUILD='$(abspath $(BUILD))' DEPS_DIR="$$(deploy/install-deps --where)" \
		timeout 900 $(PYTHON) -m pytest tests/wheel $(TEST_FLAGS)

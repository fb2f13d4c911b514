# The last release, as a peer of this tree. `make release-peer` builds it for the tests, which takes
# least time unoptimized. The benchmark has a copy of its own, compiled as this tree is.

BUILD_RELEASE = CC='$(CC)' PYTHON='$(PYTHON)' tests/release/build

.PHONY: release-peer release-peer-optimized
release-peer:
	+@$(BUILD_RELEASE) $(BUILD)/release -O0

release-peer-optimized:
	+@$(BUILD_RELEASE) $(BUILD)/release-optimized '$(CFLAGS)'

test-python: release-peer

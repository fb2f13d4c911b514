# make test-systemd, which needs root or sudo. TEST_FLAGS passes options on to pytest.

.PHONY: test-systemd release-deb
test-systemd:
	deploy/install-deps build deb test-systemd
	$(MAKE) $(PARALLEL) deb release-deb
	$(CC) -Iinclude -o $(BUILD)/deb/step tests/systemd/step.c -L$(DEB_BUILD)/lib -lgradkv
	$(if $(filter 0,$(shell id -u)),,sudo) env BUILD='$(abspath $(BUILD))' VERSION=$(VERSION) \
		DEPS_DIR="$$(deploy/install-deps --where)" PYTHONDONTWRITEBYTECODE=1 \
		timeout 900 $(PYTHON) -m pytest -p no:cacheprovider tests/systemd $(TEST_FLAGS)

# The last release's package, to upgrade from. The first word of `built` is its commit.
RELEASE := $(abspath $(BUILD))/release
release-deb: release-peer
	git archive $$(cut -d' ' -f1 $(RELEASE)/built) README.md deploy docs | tar -x -C $(RELEASE)/source
	$(MAKE) -C $(RELEASE)/source BUILD=$(RELEASE) CFLAGS=-O0 SANITIZE= WERROR= deb

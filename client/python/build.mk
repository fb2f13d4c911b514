# `make python` puts the package together in $(BUILD)/python, for use by PYTHONPATH. PYTHON picks the
# interpreter whose headers it uses; the result works with any from 3.11 on.

PYTHON_PACKAGE := $(BUILD)/python/gradkv
PYTHON_OBJECTS := $(call objects,$(wildcard client/python/ext/*.c))
PYTHON_FILES := $(patsubst client/python/%,$(BUILD)/python/%,$(wildcard \
	$(addprefix client/python/gradkv/,*.py *.pyi py.typed */*.py)))

PYTHON_OR_SYSTEM = $(if $(wildcard $(PYTHON))$(shell command -v $(PYTHON)),$(PYTHON),python3)
PYTHON_INCLUDE = $(shell $(PYTHON_OR_SYSTEM) -c 'import sysconfig; print(sysconfig.get_path("include"))')
$(PYTHON_OBJECTS): EXTRA_CPPFLAGS += -isystem '$(PYTHON_INCLUDE)'
$(PYTHON_OBJECTS): EXTRA_CFLAGS += -fvisibility=hidden

# It has its own copy of the library, and exports none of it.
$(PYTHON_PACKAGE)/_core.abi3.so: $(PYTHON_OBJECTS) $(BUILD)/lib/libgradkv.a
	@mkdir -p $(@D)
	$(LINK) -shared -Wl,--exclude-libs,ALL -o $@ $^ $(CORE_LIBS)

$(PYTHON_FILES): $(BUILD)/python/%: client/python/%
	@mkdir -p $(@D)
	ln -sf '$(CURDIR)/$<' $@

.PHONY: python test-python
python: $(PYTHON_PACKAGE)/_core.abi3.so $(PYTHON_FILES) $(BUILD)/bin/gradkvd $(BUILD)/bin/gradkv

# The variables with which Python takes this build's package and programs.
USE_BUILD = PYTHONPATH='$(abspath $(BUILD))/python' GRADKV_BIN_DIR='$(abspath $(BUILD))/bin'

# An interpreter that was built without ASan has to load it first, and leaks on purpose.
PYTHON_ASAN = LD_PRELOAD="$$($(CC) -print-file-name=libasan.so) $$($(CC) -print-file-name=libstdc++.so)" \
	ASAN_OPTIONS=detect_leaks=0

# PYTEST_FLAGS passes options on, such as -k fork. Without it, three files run at a time, which keeps
# two cores busy while tests wait.
PYTEST_FLAGS ?= --numprocesses=3 --dist=loadfile --no-loadscope-reorder
test-python: python all
	$(if $(findstring address,$(SANITIZE)),$(PYTHON_ASAN)) $(USE_BUILD) \
		timeout 1200 $(PYTHON) -m pytest $(PYTEST_FLAGS)

# More of the seeds that `make test` runs a few of.
REPLICA_SEEDS ?= 200
.PHONY: test-replica-seeds
test-replica-seeds:
	REPLICA_SEEDS=$(REPLICA_SEEDS) $(MAKE) test-python PYTEST_FLAGS=tests/python/test_replica_seeds.py

# The recipes for Trainer, Accelerate, Lightning and FSDP2. The example downloads distilgpt2.
.PHONY: test-frameworks
test-frameworks:
	deploy/install-deps build frameworks
	$(MAKE) $(PARALLEL) all python
	$(USE_BUILD) "$$(deploy/install-deps --where)/frameworks/bin/python" -m pytest \
		tests/python/frameworks.py $(TEST_FLAGS)

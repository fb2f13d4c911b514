# make soak [SOAK_MINUTES=20]
# make soak-publications [SOAK_MINUTES=20] [SOAK_SEED=1]

SOAK_MINUTES ?= 20
SOAK_SEED ?= 1
SOAK_PYTHON = PYTHONPATH='$(abspath $(BUILD))/python':tests GRADKV_BIN_DIR='$(abspath $(BUILD))/bin' \
	OPENBLAS_NUM_THREADS=1 $(PYTHON)

.PHONY: soak soak-publications
soak: python
	$(SOAK_PYTHON) -m soak $(SOAK_MINUTES)

soak-publications: python
	$(SOAK_PYTHON) -m soak.publications $$((60 * $(SOAK_MINUTES))) --seed $(SOAK_SEED)

# make soak [SOAK_MINUTES=20]

SOAK_MINUTES ?= 20

.PHONY: soak
soak: python
	PYTHONPATH='$(abspath $(BUILD))/python':tests GRADKV_BIN_DIR='$(abspath $(BUILD))/bin' \
		OPENBLAS_NUM_THREADS=1 $(PYTHON) -m soak $(SOAK_MINUTES)

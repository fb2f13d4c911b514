EXAMPLES := $(BUILD)/bin/minimal $(BUILD)/bin/fashion-mnist
all: $(EXAMPLES)

# They link as a user's program would, to the shared library.
$(EXAMPLES): $(BUILD)/bin/%: $(BUILD)/obj/client/examples/%.o $(BUILD)/lib/libgradkv.so
	@mkdir -p $(@D)
	$(LINK) -o $@ $< -L$(BUILD)/lib -Wl,-rpath,'$$ORIGIN/../lib' -lgradkv $(EXAMPLE_LIBS)

$(BUILD)/bin/fashion-mnist: EXAMPLE_LIBS := -lopenblas -lz -lm

# The build is a second make, since it has to wait for the packages.
.PHONY: demo demo-failover codec-accuracy
demo demo-failover codec-accuracy:
	@deploy/install-deps build demo $(if $(filter demo-failover,$@),etcd)
	@echo "Building..."
	@$(MAKE) --no-print-directory --silent $(PARALLEL) all
	@client/examples/$@ $(BUILD)/bin

"""The soak test: `make soak`."""

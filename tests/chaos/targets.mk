.PHONY: chaos

FAULTS ?= 500

# SEED repeats a run's faults. Their timing against the fleet's work still varies.
chaos: setup
	$(BIN)/python -m tests.chaos --faults=$(FAULTS) $(if $(SEED),--seed=$(SEED))

.PHONY: simulate

simulate: setup
	$(BIN)/python -m tests.simulation $(if $(SEED),--seed=$(SEED))

.PHONY: test-network bench

# Both make network namespaces, which needs root. ROWS selects benchmarks: make bench ROWS=refit
test-network: setup
	$(BIN)/pytest tests/network/test_*.py

bench: setup
	$(BIN)/python -m benchmarks $(ROWS)

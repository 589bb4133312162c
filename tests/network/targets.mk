.PHONY: test-network bench

# Both make network namespaces, which needs root. ROWS selects benchmarks: make bench ROWS=refit
test-network: setup
	$(BIN)/pytest tests/network/test_*.py

bench: setup .tools/vllm-0.35.0/.ready .tools/sglang-1.0.1/.ready .tools/megatron/.ready
	$(BIN)/python -m benchmarks $(ROWS)

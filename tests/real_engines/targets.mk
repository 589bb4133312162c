# Each release of an engine gets an environment of its own, with this package.
ENGINE_VENV = $(BIN)/uv venv --quiet --allow-existing --python $(BIN)/python $(@D)
ENGINE_PIP = $(BIN)/uv pip install --quiet --python $(@D) --editable .

.PHONY: test-engines test-engines-ci test-grpo
.PRECIOUS: .tools/vllm-%/.ready .tools/sglang-%/.ready

test-engines: $(addprefix test-vllm-,0.36.0 0.35.0 0.30.0 0.24.0) $(addprefix test-sglang-,1.0.1 0.5.12) test-grpo

# ONLY selects tests, as pytest's -k does: make test-vllm-0.24.0 ONLY=loaders
test-vllm-%: .tools/vllm-%/.ready
	KUBEREFIT_TEST_VLLM=$* $(BIN)/pytest tests/real_engines/test_vllm_*.py -k '$(ONLY)'

test-sglang-%: .tools/sglang-%/.ready
	KUBEREFIT_TEST_SGLANG=$* $(BIN)/pytest tests/real_engines/test_sglang_*.py -k '$(ONLY)'

# Its forced back ends run FlashInfer's Python, which only vLLM's environment has.
test-sglang-1.0.1: .tools/vllm-0.35.0/.ready

test-grpo: setup
	$(BIN)/pytest tests/real_engines/test_grpo.py

# Both engines' loaders on two ranks, an adapter and a GPU's layout in each, and one vLLM
# server under load.
CI_TESTS := tp2-qwen3] or ep2-deepseek or fp8_engine or made_whole or (vllm and a_cold_start) \
	or also_after_an_eviction or adapters_equal \
	or nccls_header or (export and fp8) or another_config or (vllm and on_dummy_weights) \
	or (a_cold_load and deepseek_fp8-B200)

test-engines-ci:
	@$(MAKE) --no-print-directory test-vllm-0.35.0 test-sglang-1.0.1 ONLY='$(CI_TESTS)'

.tools/vllm-%/.ready: pyproject.toml | .venv/.ready
	$(ENGINE_VENV)
	$(ENGINE_PIP) vllm==$*
	touch $@

.tools/sglang-%/.ready: pyproject.toml tests/real_engines/sglang-gpu-only.txt | .venv/.ready
	$(ENGINE_VENV)
	$(ENGINE_PIP) sglang==$* --excludes tests/real_engines/sglang-gpu-only.txt
	touch $@

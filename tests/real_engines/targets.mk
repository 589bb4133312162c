# Each engine gets an environment of its own, with the makers' release and this package.
ENGINE_VENV = $(BIN)/uv venv --quiet --allow-existing --python $(BIN)/python $(@D)
ENGINE_PIP = $(BIN)/uv pip install --quiet --python $(@D) --editable .
ENGINES := .tools/vllm/.ready .tools/sglang/.ready

.PHONY: test-engines test-engines-ci

test-engines: $(ENGINES)
	$(BIN)/pytest tests/real_engines

# Both engines' loaders on two ranks, and one vLLM server under load.
test-engines-ci: $(ENGINES)
	$(BIN)/pytest tests/real_engines -k "(test_loaders and not tp1) or (TestVllm and (cold_start or made_whole))"

.tools/vllm/.ready: pyproject.toml | .venv/.ready
	$(ENGINE_VENV)
	$(ENGINE_PIP) vllm==0.35.0
	touch $@

.tools/sglang/.ready: pyproject.toml tests/real_engines/sglang-gpu-only.txt | .venv/.ready
	$(ENGINE_VENV)
	$(ENGINE_PIP) sglang==1.0.1 --excludes tests/real_engines/sglang-gpu-only.txt
	touch $@

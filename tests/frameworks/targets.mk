.PHONY: test-frameworks test-frameworks-ci test-trl test-vllm-trainer test-verl test-skyrl test-megatron

VENV_312 = $(BIN)/uv venv --quiet --allow-existing --python $$($(BIN)/python -m tests.support.programs python3.12) $(@D)

test-frameworks: test-trl test-vllm-trainer test-verl test-skyrl test-megatron

test-trl: .tools/trl/.ready .tools/vllm-0.35.0/.ready
	$(BIN)/pytest tests/frameworks/test_readme.py tests/frameworks/test_trl.py -k '$(ONLY)'

test-vllm-trainer: .tools/vllm-0.35.0/.ready .tools/vllm-0.30.0/.ready
	$(BIN)/pytest tests/frameworks/test_vllm_trainer.py -k '$(ONLY)'
	KUBEREFIT_TEST_VLLM=0.30.0 $(BIN)/pytest tests/frameworks/test_vllm_trainer.py -k '$(ONLY)'

# Cold loads come from the environment of the same vLLM.
test-verl: $(addsuffix /.ready,$(addprefix .tools/,verl verl-sglang vllm-0.24.0 sglang-0.5.12))
	KUBEREFIT_TEST_VLLM=0.24.0 KUBEREFIT_TEST_SGLANG=0.5.12 $(BIN)/pytest tests/frameworks/test_verl*.py -k '$(ONLY)'

test-skyrl: .tools/skyrl/.ready .tools/vllm-0.30.0/.ready
	KUBEREFIT_TEST_VLLM=0.30.0 $(BIN)/pytest tests/frameworks/test_skyrl.py -k '$(ONLY)'

test-megatron: .tools/megatron/.ready
	$(BIN)/pytest tests/frameworks/test_megatron.py -k '$(ONLY)'

# The README's example, and one server for GRPO's training and the factory's exact refits.
test-frameworks-ci: .tools/trl/.ready .tools/vllm-0.35.0/.ready
	$(BIN)/pytest $(addprefix tests/frameworks/test_,readme.py trl.py vllm_trainer.py) \
		-k 'not (lora or manual or automatic or sidecar or outlasts or async)'

.tools/trl/.ready: pyproject.toml | .venv/.ready
	$(ENGINE_VENV)
	$(ENGINE_PIP) 'trl[vllm,peft]==1.21.0' vllm==0.35.0
	touch $@

.tools/verl/.ready: pyproject.toml | .venv/.ready
	$(ENGINE_VENV)
	$(ENGINE_PIP) verl==0.9.1 vllm==0.24.0 tensordict==0.10.0
	touch $@

# In two steps, since verl takes another transformers than the one that SGLang pins.
.tools/verl-sglang/.ready: pyproject.toml tests/real_engines/sglang-gpu-only.txt | .venv/.ready
	$(ENGINE_VENV)
	$(ENGINE_PIP) sglang==0.5.12 --excludes tests/real_engines/sglang-gpu-only.txt
	$(ENGINE_PIP) verl==0.9.1 transformers==5.9.0 tensordict==0.10.0 cachetools
	touch $@

# Bridge's own requirements have packages that build only for a GPU. The tests stand in for those.
.tools/megatron/.ready: pyproject.toml | .venv/.ready
	$(VENV_312)
	$(ENGINE_PIP) '$(TORCH)' megatron-core==0.21.0 transformers==5.23.0 accelerate datasets einops \
		hydra-core peft tensorboard torchvision
	$(BIN)/uv pip install --quiet --python $(@D) --no-deps megatron-bridge==0.8.0
	touch $@

# SkyRL's own extras have packages that build only for a GPU. Its weight sync needs just these.
SKYRL := skyrl==0.4.0 vllm==0.30.0 ray==2.57.0 accelerate func_timeout gcsfs hydra-core jaxtyping \
	loguru omegaconf orjson polars pybase64 s3fs skyrl-gym tensorboard tensordict torchdata \
	vllm-router wandb

.tools/skyrl/.ready: pyproject.toml | .venv/.ready
	$(VENV_312)
	$(ENGINE_PIP) $(SKYRL)
	touch $@

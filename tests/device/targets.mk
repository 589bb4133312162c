.PHONY: test-device test-gpu gpu-wheels

# Of the machine with the GPU.
GPU_PYTHON_VERSION ?= 3.12
GPU_CUDA ?= 13

# The simulated GPU changes torch for the whole process, so these have a run of pytest to themselves.
test-device: setup
	$(BIN)/pytest $(filter-out %/test_kernels.py,$(wildcard tests/device/test_*.py))

gpu-wheels:
	$(PYTHON) -m tests.device.wheels --python-version=$(GPU_PYTHON_VERSION) --cuda=$(GPU_CUDA)

# PYTHON must have torch and Triton. Everything else comes from .gpu-wheels.
# STEPS selects some of: sparse, kernels, dense, refits.
test-gpu:
	$(PYTHON) -m tests.device.on_gpu $(STEPS)

.PHONY: test-device test-gpu gpu-wheels

# Of the machine with the GPU.
GPU_PYTHON_VERSION ?= 3.12
GPU_CUDA ?= 13

# The interpreter takes all the time that it gets, and the tests beside it have deadlines.
test-device: setup
	nice $(BIN)/pytest $(filter-out %/test_kernels.py,$(wildcard tests/device/test_*.py))

gpu-wheels:
	$(PYTHON) -m tests.device.wheels --python-version=$(GPU_PYTHON_VERSION) --cuda=$(GPU_CUDA)

# PYTHON must have torch and Triton. Everything else comes from .gpu-wheels.
test-gpu:
	$(PYTHON) -m tests.device.on_gpu

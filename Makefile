PYTHON ?= python3
TORCH ?= torch==2.13.0
WORKERS ?= 4
BIN := .venv/bin
# In a folder of its own, or transformers would find it and import it in every program.
DEEPSPEED := --no-build-isolation --no-deps --upgrade --target .venv/deepspeed deepspeed==0.20.3
# Likewise. The simulated GPU runs the kernels in its interpreter.
TRITON := --no-deps --upgrade --target .venv/triton triton==3.9.0
# The oldest that vLLM allows. A test runs a refit on it.
PROTOBUF := --no-deps --upgrade --target .venv/protobuf protobuf==5.29.6

# Tests start many short processes, and each would compile torch again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: setup demo test test-system lint stubs dist

setup: .venv/.ready

.venv/.ready: pyproject.toml requirements-dev.txt $(wildcard agent/kuberefit/kernels/c/*.[ch])
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --no-compile '$(TORCH)'
	$(BIN)/pip install --quiet --no-compile --editable '.[demo]' --requirement requirements-dev.txt
	$(BIN)/pip install --quiet --no-compile $(DEEPSPEED)
	$(BIN)/pip install --quiet --no-compile $(TRITON)
	$(BIN)/pip install --quiet --no-compile $(PROTOBUF)
	touch $@

demo: setup
	$(BIN)/kuberefit demo

# These run whole jobs for long: under the operator, as commands, or through storms of faults.
SYSTEM := $(addprefix tests/,operator cli compatibility chaos simulation)
# More workers than cores, since the tests spend much of their time waiting.
PYTEST = $(BIN)/pytest --numprocesses=$(WORKERS) --dist=loadgroup --no-loadscope-reorder

test: setup
	$(PYTEST) $(addprefix --ignore=,$(SYSTEM))

test-system: setup
	$(PYTEST) $(SYSTEM)

lint: setup .tools/protoc/.ready
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$$($(BIN)/python -m tests.support.programs buf) lint protos
	rm -rf build/stubs && mkdir -p build/stubs
	$(PROTOC) --python_out=build/stubs --pyi_out=build/stubs
	diff -r -x __init__.py -x __pycache__ build/stubs/kuberefit/v1 agent/kuberefit/v1

# Generated code runs on its own protobuf release and later ones, so the oldest we support makes it.
PROTOC := .tools/protoc/bin/python -m grpc_tools.protoc -Iprotos protos/kuberefit/v1/*.proto

.tools/protoc/.ready: Makefile
	$(PYTHON) -m venv .tools/protoc
	.tools/protoc/bin/pip install --quiet grpcio-tools==1.71.2
	touch $@

stubs: .tools/protoc/.ready
	$(PROTOC) --python_out=agent --pyi_out=agent

.tools/build/.ready:
	$(PYTHON) -m venv .tools/build
	.tools/build/bin/pip install --quiet build py-rattler
	touch $@

# The wheel is built from the source package. A user's install may go without the C, but not this.
dist: .tools/build/.ready
	rm -rf dist
	.tools/build/bin/python -m build --quiet
	$(PYTHON) -m zipfile --list dist/*.whl | grep '_passes.*\.so'
	$$(.tools/build/bin/python -m tests.support.programs helm) package charts/kuberefit --destination dist

include $(wildcard tests/*/targets.mk)

.PHONY: test-kernels test-c test-triton fuzz

SECONDS ?= 600
PASSES := $(filter-out %/module.c,$(wildcard agent/kuberefit/kernels/c/*.c))

# Installs those of the Debian packages that are missing, which needs root.
APT_INSTALL = [ "$$(dpkg-query -W -f='$${Status}\n' $(1) 2>/dev/null | grep -c 'ok installed')" = $(words $(1)) ] \
	|| { apt-get update -qq && DEBIAN_FRONTEND=noninteractive apt-get install -qq --no-install-recommends $(1); }

test-kernels: setup
	@$(MAKE) --no-print-directory --jobs=2 --output-sync test-triton test-c

# KUBEREFIT_TEST_TRITON names the folder of another release, such as .tools/oldest-triton.
test-triton: setup .tools/oldest-triton/.ready
	KUBEREFIT_TEST_DEVICE=ptx $(BIN)/pytest tests/device/test_kernels.py
	$(BIN)/pytest tests/kernels/compile_for_gpus.py tests/kernels/check_executor.py
	KUBEREFIT_TEST_TRITON=.tools/oldest-triton $(BIN)/pytest tests/kernels/compile_for_gpus.py -k budget

# The one that the oldest supported torch brings.
.tools/oldest-triton/.ready: | .venv/.ready
	$(BIN)/uv pip install --quiet --python $(BIN)/python --no-deps --target $(@D) triton==3.6.0
	touch $@

test-c: setup
	$(call APT_INSTALL,gcc libc6-dev gcc-aarch64-linux-gnu libc6-dev-arm64-cross qemu-user)
	$(BIN)/pytest tests/kernels/other_builds.py

# The inputs that it finds stay in build/fuzz/corpus, and the next run starts from them.
fuzz:
	$(call APT_INSTALL,clang libclang-rt-dev)
	mkdir -p build/fuzz/corpus
	clang -g -O2 -fsanitize=fuzzer,address,undefined -fno-sanitize-recover=all \
		-Iagent/kuberefit/kernels/c $(PASSES) tests/kernels/fuzz.c -o build/fuzz/patches
	cd build/fuzz && ./patches -max_total_time=$(SECONDS) -max_len=1024 -print_final_stats=1 corpus

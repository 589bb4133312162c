.PHONY: test-package

test-package:
	PYTHON='$(PYTHON)' TORCH='$(TORCH)' sh tests/packaging/install_and_run.sh

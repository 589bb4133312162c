.PHONY: test-architectures

test-architectures: setup
	KUBEREFIT_TEST_ALL_ARCHITECTURES=1 HF_HUB_DISABLE_PROGRESS_BARS=1 TRANSFORMERS_VERBOSITY=error \
		$(BIN)/pytest -s --timeout=3600 tests/models/test_architectures.py

.PHONY: test-architectures

test-architectures: setup
	KUBEREFIT_TEST_ALL_ARCHITECTURES=1 $(BIN)/pytest -s --timeout=3600 tests/models/test_architectures.py

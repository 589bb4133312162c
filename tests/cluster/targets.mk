.PHONY: test-cluster test-cluster-vllm test-images

# test-cluster does this too, and then finds the slow steps done.
test-images: setup
	$(BIN)/python -c 'from tests.cluster import images; images.build()'

# CLUSTER names the kubeconfig of a cluster that has the images. Without it a node is started here.
test-cluster: setup
	KUBEREFIT_TEST_CLUSTER='$(CLUSTER)' $(BIN)/pytest --exitfirst --verbose --timeout=1800 tests/cluster/test_*.py

test-cluster-vllm: setup .tools/vllm-0.35.0/.ready
	$(BIN)/pytest --timeout=1800 tests/cluster/real_vllm.py

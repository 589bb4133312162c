from tests.real_engines import quantisers
from tests.real_engines.export_checks import ExportChecks, setups


class TestVllm(ExportChecks):
    name = "vllm"
    setups = setups(
        {"quant_method": "modelopt", "quant_algo": "MXFP8", "ignore": ["lm_head"]}, "B200"
    )

    def overriding(self, fields):
        return {"hf_overrides": fields}

    def test_block_fp8_is_vllms_but_for_halving_where_its_largest_code_is_224(self, job_and_rank):
        assert job_and_rank[1].call(quantisers.block_fp8_beside_vllms) == [{(224, 0.5)}]

    def test_mxfp8_is_vllms(self, job_and_rank):
        assert job_and_rank[1].call(quantisers.mxfp8_groups_unlike_vllms) == [0]

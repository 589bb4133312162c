import json

from tests.real_engines.export_checks import ExportChecks, setups


class TestSglang(ExportChecks):
    name = "sglang"
    setups = setups(
        {"quant_method": "mxfp8", "activation_scheme": "dynamic", "weight_block_size": [1, 32]},
        "H100",
    )

    def overriding(self, fields):
        return {"json_model_override_args": json.dumps(fields)}

from pathlib import Path

import pytest
import yaml

EXAMPLES = Path(__file__).parents[2] / "examples"
SCHEMA = yaml.safe_load((EXAMPLES.parent / "crds/refitjobs.yaml").read_text())


def check_known(value, schema):
    for name, field in value.items():
        known = schema["properties"][name]
        assert field in known.get("enum", [field])
        if "properties" in known:
            check_known(field, known)


@pytest.mark.parametrize("name", ["vllm", "vllm-multinode", "sglang"])
def test_an_engines_manifest_joins_its_own_job(name):
    job, workload, _ = yaml.safe_load_all((EXAMPLES / f"{name}.yaml").read_text())
    schema = SCHEMA["spec"]["versions"][0]["schema"]["openAPIV3Schema"]
    check_known(job["spec"], schema["properties"]["spec"])
    spec = workload["spec"]
    pod = spec.get("template") or spec["leaderWorkerTemplate"]["workerTemplate"]
    selected = job["spec"]["inference"]["selector"]["matchLabels"]
    assert pod["metadata"]["labels"] == selected | {"kuberefit.dev/job": job["metadata"]["name"]}

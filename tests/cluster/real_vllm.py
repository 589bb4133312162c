"""A real vLLM in a pod whose image has no kuberefit. `make test-cluster-vllm` runs this."""

import json
import shutil
from contextlib import suppress

import torch
import yaml
from transformers import AutoConfig, AutoModelForCausalLM

from tests.cluster import images, packages
from tests.cluster.example import NAMESPACE, SYSTEM, Example
from tests.operator.platform import CHART
from tests.real_engines.ranks import ENVIRONMENT, NEWEST
from tests.real_engines.server import PROMPT
from tests.support import stock
from tests.support.control_plane import CommandFailed, eventually
from tests.support.programs import ROOT, TOOLS

LABEL = {"kuberefit.dev/job": "grpo"}
# These make it run on a CPU. None concerns kuberefit.
FLAGS = [
    "--skip-tokenizer-init",
    "--enforce-eager",
    "--max-model-len=512",
    "--max-num-seqs=4",
    f"--kv-cache-memory-bytes={1 << 25}",
    "--worker-cls=vllm_kernels.Worker",
    '--compilation-config={"custom_ops": ["none"]}',
    "--return-tokens-as-token-ids",
]
ASK = """
import sys, urllib.request as web
url, headers = "http://127.0.0.1:8000/v1/completions", {"Content-Type": "application/json"}
print(web.urlopen(web.Request(url, sys.argv[1].encode(), headers)).read().decode())
"""
CONTEXT = {
    "runAsUser": 3000,
    "runAsNonRoot": True,
    "readOnlyRootFilesystem": True,
    "allowPrivilegeEscalation": False,
    "capabilities": {"drop": ["ALL"]},
    "seccompProfile": {"type": "RuntimeDefault"},
}


def pod(name, labels, **container):
    mounts = {"packages": "/packages", "tmp": "/tmp", "shm": "/dev/shm"}
    container |= {
        "name": "main",
        "securityContext": CONTEXT,
        "volumeMounts": [{"name": name, "mountPath": path} for name, path in mounts.items()],
    }
    volumes = [
        {"name": "packages", "persistentVolumeClaim": {"claimName": "vllm", "readOnly": True}},
        {"name": "tmp", "emptyDir": {}},
        {"name": "shm", "emptyDir": {"medium": "Memory"}},
    ]
    spec = {"containers": [container], "volumes": volumes, "restartPolicy": "Never"}
    metadata = {"name": name, "labels": labels}
    return {"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": spec}


def server(name, labels, *arguments):
    variables = ENVIRONMENT | {"HOME": "/tmp", "USER": "vllm", "VLLM_PLUGINS": "another"}
    del variables["PYTHONPATH"]
    return pod(
        name,
        labels,
        image=images.STOCK,
        command=["python3", "/packages/bin/vllm", "serve", *arguments, *FLAGS],
        env=[{"name": name, "value": value} for name, value in variables.items()],
    )


def save_versions(folder):
    """Two checkpoints, which differ in one element of 200."""
    sizes = {"hidden_size": 64, "intermediate_size": 128, "head_dim": 32, "vocab_size": 512}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2, "num_hidden_layers": 2}
    torch.manual_seed(0)
    config = AutoConfig.for_model("qwen3", initializer_range=0.3, **sizes, **heads)
    model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    for version in (1, 2):
        model.save_pretrained(folder / str(version))
        for tensor in model.state_dict().values():
            tensor[torch.rand(tensor.shape) < 0.005] *= -1
    for file in folder.glob("*/*"):
        file.chmod(0o644)


def test_a_stock_vllm_gets_the_label_takes_refits_and_answers_as_a_cold_start(cluster, tmp_path):
    def create(manifest):
        (file := tmp_path / "manifest.yaml").write_text(yaml.safe_dump(manifest))
        example.kubectl("create", "-f", file)

    def answer(name):
        def ask():
            phase = example.get(f"pod/{name}")["status"]["phase"]
            assert phase != "Failed", example.kubectl("logs", name, "--tail=80")
            with suppress(CommandFailed):
                return example.kubectl("exec", name, "-c", "main", "--", "python3", "-c", ASK, body)

        return json.loads(eventually(ask, f"{name} to answer", 900))["choices"][0]["logprobs"]

    fields = {"max_tokens": 12, "temperature": 0, "ignore_eos": True, "logprobs": 0}
    body = json.dumps({"prompt": PROMPT, **fields})
    example = Example(cluster)
    cluster.helm("install", "kuberefit", CHART, "-n", SYSTEM, "--create-namespace", "--wait")
    cluster.kubectl("create", "namespace", NAMESPACE)
    enforce = "pod-security.kubernetes.io/enforce=restricted"
    cluster.kubectl("label", "namespace", NAMESPACE, enforce)
    example.kubectl("apply", "-f", ROOT / "examples/refitjob.yaml")
    environment = TOOLS / f"vllm-{NEWEST['vllm']}"
    with packages.claim(example, "vllm", environment, stock.NOT_IN_VLLM) as folder:
        (folder / "bin").mkdir(exist_ok=True)
        shutil.copy(environment / "bin/vllm", folder / "bin")
        shutil.copy(ROOT / "tests/real_engines/vllm_kernels.py", folder)
        save_versions(folder / "versions")
        labels = LABEL | {"app": "engine"}
        create(server("refitted", labels, "/packages/versions/1", "--load-format=dummy"))
        create(server("cold", {}, "/packages/versions/2"))
        cold, answers = answer("cold"), []
        for version in (1, 2):
            image = f"localhost/kuberefit-agent:{images.VERSION}"
            args = ["push", f"/packages/versions/{version}", f"--version={version}"]
            create(pod(f"push-{version}", LABEL | {"app": "push"}, image=image, args=args))
            answer("refitted")
            example.wait("currentVersion", version)
            answers.append(answer("refitted"))
            succeeded = "--for=jsonpath={.status.phase}=Succeeded"
            example.kubectl("wait", f"pod/push-{version}", succeeded, "--timeout=240s")
        assert answers[0] != answers[1] == cold
        example.await_ready(1)
        with_no_label = ["exec", "cold", "--", "python3", "-c"]
        absent = "from importlib.util import find_spec; print(find_spec('kuberefit'))"
        assert example.kubectl(*with_no_label, absent) == "None\n"

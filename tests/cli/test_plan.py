import json
import subprocess
import sys

import pytest
import torch
import torch.distributed as dist
from torch.testing._internal.distributed.fake_pg import FakeStore
from transformers.distributed import DistributedConfig

from kuberefit.cli import main
from kuberefit.cli.plan import parse, ranks
from kuberefit.trainer.sources import sharding
from tests.trainers.models import config, tiny

SPLIT = ["--trainer", "fsdp=3", "--inference", "tp=2"]


@pytest.fixture
def kuberefit(monkeypatch, capsys):
    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["kuberefit", "plan", *map(str, arguments)])
        with pytest.raises(SystemExit) as ended:
            main()
        out, err = capsys.readouterr()
        status = ended.value.code
        return (1, out, status) if isinstance(status, str) else (status, out, err)

    return run


@pytest.fixture
def plan(kuberefit):
    def run(*arguments):
        status, out, err = kuberefit(*arguments, "--json")
        assert status == 0, err
        return json.loads(out)

    return run


@pytest.fixture
def folder(tmp_path):
    config("llama", dtype="bfloat16").save_pretrained(tmp_path)
    return tmp_path


def elements(model, word=""):
    return sum(t.numel() for name, t in model.state_dict().items() if word in name)


def test_a_pod_pulls_once_what_its_ranks_share(plan, folder):
    model = tiny("llama")
    together, apart = (plan(folder, *SPLIT, "--ranks-per-pod", n) for n in (2, 1))
    assert together["needed_bytes"] == together["wire_bytes"] == 2 * elements(model)
    replicated = elements(model, "norm")
    assert apart["needed_bytes"] == apart["wire_bytes"] == 2 * (elements(model) + replicated)
    assert apart["first_wire_bytes"] > apart["wire_bytes"]
    assert sum(pod["sent_bytes"] for pod in apart["trainer_pods"]) == 2 * elements(model)
    assert together["plan_seconds"] > 0


def test_the_busiest_link_sets_the_least_time_whatever_the_replicas(plan, folder):
    split = ["--trainer", "fsdp=1", "--inference", "tp=2", "--ranks-per-pod", 1]
    one, many = (plan(folder, *split, "--link-gbps", 2, "--replicas", n) for n in (1, 9))
    size = 2 * elements(tiny("llama"))
    assert one["busiest_link"] == {"pod": "trainer pod 0", "bytes": size}
    assert one["least_seconds"] == many["least_seconds"] == pytest.approx(size * 8 / 2e9)
    assert one["wire_bytes"] == many["wire_bytes"]


@pytest.mark.parametrize("trainer", ["fsdp=8", "dp=2,pp=2,fsdp=2,tp=2,ep=4", "ep=4"])
def test_stages_and_expert_ranks_pull_only_their_own(plan, tmp_path, trainer):
    model = tiny("qwen3_moe")
    model.config.save_pretrained(tmp_path)
    result = plan(tmp_path, "--trainer", trainer, "--inference", "pp=2,ep=4", "--ranks-per-pod", 1)
    layer = elements(model, "layers.0.") - elements(model, "layers.0.mlp.experts") * 3 // 4
    first = layer + elements(model, "embed")
    last = layer + elements(model, "lm_head") + elements(model, "model.norm")
    pulled = [pod["wire_bytes"] // 4 for pod in result["inference_pods"]]
    assert pulled == [first] * 4 + [last] * 4


def test_a_tied_head_is_counted_once(plan, tmp_path):
    model = tiny("llama", tie_word_embeddings=True)
    model.config.save_pretrained(tmp_path)
    once = sum(parameter.nbytes for parameter in model.parameters())
    assert plan(tmp_path, *SPLIT)["wire_bytes"] == once


@pytest.mark.parametrize("kind", ["llama", "qwen2", "deepseek_v3"])
def test_shares_are_those_that_transformers_gives_a_rank(kind):
    model = ranks.build(config(kind, vocab_size=40).to_dict())
    ours = ranks.Sharding(model, parse("tp=2", "", ["tp"]), "")
    dist.init_process_group("fake", store=FakeStore(), rank=1, world_size=2)
    try:
        wanted = DistributedConfig(tp_size=2, ep_size=2 if model.ep_plan else 1)
        wanted, _, meshes = model.prepare_distribute_model(wanted)
        with torch.device("meta"):
            theirs = model.maybe_distribute_model(model, wanted, meshes).state_dict()
        assert any(hasattr(tensor, "placements") for tensor in theirs.values())
        for name, tensor in theirs.items():
            real = sharding.splits_of(name, tensor) if hasattr(tensor, "placements") else []
            planned = dict(ours.splits(name, tensor.shape))[1]
            assert sharding.dtensor_parts(tensor.shape, planned, 0) == sharding.dtensor_parts(
                tensor.shape, real, 0
            )
    finally:
        dist.destroy_process_group()


def test_the_table_names_pods_links_and_time(kuberefit, folder):
    status, out, _ = kuberefit(folder, *SPLIT, "--ranks-per-pod", 1, "--replicas", 3)
    assert status == 0
    for words in ("trainer 0", "inference 1", "Host memory", "Busiest link", "Least time", "3 x"):
        assert words in out


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_files_read_the_same_however_they_were_saved(plan, folder, encoding):
    clean = plan(folder, *SPLIT)
    index = {"weight_map": {"lm_head.weight": "1.safetensors", "mtp.é": "2.safetensors"}}
    settings = json.loads((folder / "config.json").read_text())
    for name, content in {"config.json": settings, "model.safetensors.index.json": index}.items():
        text = json.dumps(content, indent="\t", ensure_ascii=False) + "\n\n"
        (folder / name).write_text(text, encoding, newline="\r\n")
    saved = plan(folder / "config.json", *SPLIT)
    assert saved["inference_pods"] == clean["inference_pods"]
    assert clean["notes"] == [] and "mtp.é" in saved["notes"][0]


@pytest.mark.parametrize(
    ("content", "arguments", "message"),
    [
        (None, SPLIT, "has no config.json"),
        ('{"model_type": "llama",}', SPLIT, "line 1 column 24"),
        ("[]", SPLIT, "must hold a JSON object"),
        ('{"model_type": "mine"}', SPLIT, "model_type 'mine'"),
        ('{"model_type": "llama", "hidden_size": "big"}', SPLIT, "hidden_size"),
        ('{"model_type": "llama", "num_hidden_layers": 99999999}', SPLIT, "1 to 2048"),
        ("", ["--trainer", "fsdp=0", "--inference", "tp=2"], "'fsdp=0' is not KEY=COUNT"),
        ("", ["--trainer", "fsdp=2", "--inference", "fsdp=2"], "each of tp, pp, ep"),
        ("", ["--trainer", "fsdp=999999", "--inference", "tp=2"], "limit is 4096"),
        ("", ["--trainer", "fsdp=4,ep=3", "--inference", "tp=2"], "ep=3 does not fit"),
        ("", ["--trainer", "fsdp=2", "--inference", "pp=3"], "more than the 2 layers"),
        ("", ["--trainer", "fsdp=2", "--inference", "ep=2"], "no expert-parallel plan"),
        ("", [*SPLIT, "--link-gbps", "nan"], "above 0"),
    ],
)
def test_a_mistake_is_named_in_a_few_lines(kuberefit, folder, content, arguments, message):
    if content is None:
        (folder / "config.json").unlink()
    elif content:
        (folder / "config.json").write_text(content)
    status, out, err = kuberefit(folder, *arguments)
    assert status and not out and message in err and len(err.splitlines()) <= 4


def test_help_and_mistakes_need_no_torch():
    code = "import sys, kuberefit.cli.plan, kuberefit.cli.demo; assert 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], check=True)

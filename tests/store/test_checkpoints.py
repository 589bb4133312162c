"""`kuberefit push` and `kuberefit export`, against what transformers and PEFT write and read."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path
from threading import Event, Thread

import peft
import pytest
import safetensors.numpy
import safetensors.torch
import torch
import transformers

from kuberefit import RefitError
from kuberefit.agent.attachment import Attachment
from kuberefit.cli.push.steps import Push
from kuberefit.store import export as exporting
from kuberefit.store import headers
from kuberefit.store.checkpoints import INDEX, BadModel
from kuberefit.store.files import Folder
from kuberefit.store.objects import BadStore
from kuberefit.store.opening import open_checkpoint
from kuberefit.tiles import layout
from tests.refit.rig import WAIT, Engine, eventually, weights
from tests.store.rig import RunningStore, arrays, flip, same

FORMAT_1 = Path(__file__).with_name("format_1")
SMALL = {"vocab_size": 96, "hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2}
SMALL |= {"num_attention_heads": 4, "num_key_value_heads": 2}
CONFIGS = {
    "tied": lambda: transformers.LlamaConfig(tie_word_embeddings=True, **SMALL),
    "experts": lambda: transformers.Qwen3MoeConfig(
        num_experts=4, num_experts_per_tok=2, moe_intermediate_size=16, **SMALL
    ),
}


def language_model(kind="tied", seed=0, dtype=torch.bfloat16):
    torch.manual_seed(seed)
    return transformers.AutoModelForCausalLM.from_config(CONFIGS[kind](), dtype=dtype)


def equal(model, other):
    ours, theirs = model.state_dict(), other.state_dict()
    return ours.keys() == theirs.keys() and all(torch.equal(ours[n], theirs[n]) for n in ours)


def follow(job, model, **options):
    """An engine that takes each version by itself. The list gets its reports."""
    receiver, over, reports = job.receiver(model, transport="auto", **options), Event(), []

    def serve():
        while not over.wait(0.01):
            reports.extend(filter(None, [receiver.update()]))

    thread = Thread(target=serve)
    thread.start()
    job.callback(thread.join)
    job.callback(over.set)
    return reports


def push(job, folder, version=None, name="", timeout=WAIT, **options):
    attachment = Attachment(job.address, "auto")
    try:
        pusher = Push(attachment, name, timeout, lambda *_: None)
        return pusher.run(open_checkpoint(str(folder)), version, **options).commit
    finally:
        attachment.close()


def export(store, out, revision=None, name=""):
    exporting.export(Folder(store), out, name, revision, lambda *_: None)
    return out


def command(*arguments, **environment):
    line = [sys.executable, "-X", "importtime", "-m", "kuberefit", *map(str, arguments)]
    done = subprocess.run(line, env=os.environ | environment, capture_output=True, text=True)
    lines = done.stderr.splitlines()
    assert not [each for each in lines if each.endswith("| torch")]
    return done.returncode, done.stdout, [each for each in lines if "import time:" not in each]


@pytest.mark.parametrize(("kind", "shard_size"), [("tied", "1GB"), ("experts", "20KB")])
def test_an_engine_takes_a_pushed_checkpoint_exactly(job, tmp_path, kind, shard_size):
    saved, engine = language_model(kind, 1), language_model(kind, 2)
    saved.save_pretrained(tmp_path, max_shard_size=shard_size)
    assert (tmp_path / INDEX).exists() == (kind == "experts")
    follow(job, engine)
    assert [push(job, tmp_path, asked).version for asked in (None, 40, None)] == [1, 40, 41]
    assert equal(engine, saved)


@pytest.mark.parametrize("sidecar", [False, True])
def test_the_command_shows_progress_needs_no_torch_and_waits_for_the_store(job, tmp_path, sidecar):
    safetensors.torch.save_file(weights(3), tmp_path / "model.safetensors")
    RunningStore(job, tmp_path / "store")
    follow(job, model := Engine(), group="e")
    address = job.pod("pusher").address if sidecar else job.address
    code, out, err = command("push", tmp_path, KUBEREFIT_RENDEZVOUS=address)
    assert (code, out) == (0, "Version 1, revision 1, is served by e.\n")
    assert "Reading the checkpoint: 100%" in err
    assert model.holds(weights(3)) and job.client.status().stored_revisions == (1,)
    code, out, _ = command("export", tmp_path / "store", tmp_path / "out")
    assert code == 0 and "no config.json" in out
    assert model.holds(safetensors.torch.load_file(tmp_path / "out/model.safetensors"))


def test_tiles_that_the_fleet_holds_from_a_trainer_are_not_sent_again(job, tmp_path):
    trained, engine = language_model(dtype=torch.float32), language_model(seed=1)
    reports = follow(job, engine)
    with job.publisher(trained, dtype=torch.bfloat16, transport="auto") as publisher:
        publisher.publish(5)
        publisher.wait(5, WAIT)
    trained = trained.bfloat16()
    changed = trained.model.layers[1].mlp.up_proj.weight
    changed.data += 1
    trained.save_pretrained(tmp_path)
    assert [push(job, tmp_path).version for _ in range(2)] == [6, 7]
    eventually(lambda: len(reports) == 3)
    assert [report.wire_bytes for report in reports[1:]] == [changed.nbytes, 0]
    assert equal(engine, trained)


def test_ranks_of_any_cut_take_tiles_that_are_smaller_than_a_row(job, tmp_path, monkeypatch):
    monkeypatch.setattr(layout, "TILE_BYTES", 24)
    engines = [Engine(rank, 2) for rank in range(2)]
    for rank, engine in enumerate(engines):
        follow(job, engine, rank=rank, world_size=2, group="tp")
    for version in (1, 2):
        safetensors.torch.save_file(weights(version), tmp_path / "mine.safetensors")
        push(job, tmp_path)
        assert all(engine.holds(weights(version)) for engine in engines)


def with_adapter(seed):
    config = peft.LoraConfig(r=2, target_modules=["q_proj"], init_lora_weights=False)
    base = language_model()
    torch.manual_seed(seed)
    return peft.get_peft_model(base, config)


def test_an_adapter_goes_from_peft_to_the_fleet_and_back_to_peft(job, tmp_path):
    RunningStore(job, tmp_path / "store")
    saved, engine = with_adapter(1), with_adapter(2)
    saved.save_pretrained(tmp_path / "in")
    follow(job, engine, name="math")
    assert push(job, tmp_path / "in", name="math").adapter and equal(engine, saved)
    out = export(tmp_path / "store", tmp_path / "out", name="math")
    assert equal(peft.PeftModel.from_pretrained(language_model(), out), saved)

    language_model().save_pretrained(tmp_path / "whole")
    with pytest.raises(RefitError, match="math is an adapter, and the checkpoint is a whole"):
        push(job, tmp_path / "whole", name="math")


def test_a_push_that_is_not_served_fails_with_the_cause(job, tmp_path):
    safetensors.torch.save_file({"norm": torch.zeros(16)}, tmp_path / "model.safetensors")
    with pytest.raises(RefitError, match=r"Still waiting for 1 replicas, of which 0 are there"):
        push(job, tmp_path, timeout=1)
    with pytest.raises(RefitError, match=r"revision, 2, and is in no store.* pinRevision: 1"):
        push(job, tmp_path, 2**63 - 1, timeout=1)
    with pytest.raises(RefitError, match="Give a --version"):
        push(job, tmp_path)


@pytest.fixture
def sharded(tmp_path):
    for number, name in enumerate("ab", 1):
        file = tmp_path / f"model-0000{number}-of-00002.safetensors"
        safetensors.torch.save_file({name: torch.ones(4)}, file)
    write_index(tmp_path)
    return tmp_path


FIRST, SECOND = (f"model-0000{number}-of-00002.safetensors" for number in (1, 2))


def write_index(folder, encoding="utf-8", **changes):
    listed = {name: file for name, file in ({"a": FIRST, "b": SECOND} | changes).items() if file}
    (folder / INDEX).write_text(json.dumps({"weight_map": listed}), encoding)


def write_header(path, header, data=b""):
    text = json.dumps(header).encode()
    path.write_bytes(len(text).to_bytes(8, "little") + text + data)


def entry(dtype="F32", shape=(4,), offsets=(0, 16)):
    return {"b": {"dtype": dtype, "shape": shape, "data_offsets": offsets}}


FLAWS = {
    f"Cannot read .*{SECOND}": lambda at: (at / SECOND).unlink(),
    "needs their index": lambda at: (at / INDEX).unlink(),
    "not the name of a safetensors file": lambda at: write_index(at, b=f"../x/{SECOND}"),
    "cannot be read as JSON": lambda at: (at / INDEX).write_text('{"weight_map": {'),
    "has no weight_map": lambda at: (at / INDEX).write_text("{}"),
    "has no tensors": lambda at: write_index(at, a=None, b=None),
    "where its header calls for": lambda at: write_header(at / SECOND, entry(), bytes(15)),
    "Git LFS pointer": lambda at: (at / SECOND).write_text("version 1\noid sha256:0\nsize 9\n"),
    "no whole header": lambda at: (at / SECOND).write_bytes(b""),
    "do not fit its shape": lambda at: write_header(at / SECOND, entry(shape=[5]), bytes(16)),
    "not one of whole numbers": lambda at: write_header(at / SECOND, entry(shape=[-2, -2])),
    "the dtype 'F6_E2M3'": lambda at: write_header(at / SECOND, entry("F6_E2M3")),
    "header is malformed": lambda at: write_header(at / SECOND, [1]),
    "several checkpoints": lambda at: shutil.copy(at / FIRST, at / "model.safetensors"),
    "has no safetensors files": lambda at: [each.unlink() for each in at.iterdir()],
}


@pytest.mark.parametrize("cause", FLAWS)
def test_a_checkpoint_with_a_flaw_is_refused_by_its_cause(sharded, cause):
    FLAWS[cause](sharded)
    with pytest.raises(BadModel, match=cause):
        open_checkpoint(str(sharded))


def test_the_command_refuses_before_it_publishes_anything(job, sharded):
    (sharded / SECOND).unlink()
    code, _, err = command("push", sharded, KUBEREFIT_RENDEZVOUS=job.address)
    assert (code, len(err)) == (1, 1) and SECOND in err[0]
    assert job.client.status().run is None


def test_a_checkpoint_is_found_as_people_leave_it(sharded):
    for encoding in ("utf-8-sig", "utf-16"):
        write_index(sharded, encoding)
        assert list(open_checkpoint(str(sharded)).tensors) == ["a", "b"]
    assert list(open_checkpoint(str(sharded / INDEX)).tensors) == ["a", "b"]
    (sharded / FIRST).rename(sharded / "model.safetensors")
    (sharded / SECOND).unlink()
    assert list(open_checkpoint(str(sharded)).tensors) == ["a"]


def test_a_hub_name_is_read_from_the_hubs_cache(job, sharded, tmp_path_factory):
    cache, revision = tmp_path_factory.mktemp("hub"), "0" * 40
    shutil.copytree(sharded, cache / "models--org--tiny" / "snapshots" / revision)
    (cache / "models--org--tiny/refs").mkdir()
    (cache / "models--org--tiny/refs/main").write_text(revision)
    follow(job, model := torch.nn.ParameterDict({name: torch.zeros(4) for name in "ab"}))
    hub = {"HF_HUB_CACHE": str(cache), "HF_HUB_OFFLINE": "1", "KUBEREFIT_RENDEZVOUS": job.address}
    assert command("push", "org/tiny", **hub)[0] == 0 and model["b"].sum() == 4
    code, _, err = command("push", "org/absent", **hub)
    assert code == 1 and "is not a folder, and the hub says" in err[-1]


def test_every_dtype_is_read_and_written_as_the_safetensors_library_does(tmp_path):
    random = torch.randint(2, (3, 16), dtype=torch.uint8)
    tensors = {n: random.clone().view(getattr(torch, n)) for n in headers.DTYPES.values()}
    safetensors.torch.save_file(tensors, theirs := tmp_path / "theirs")
    found = headers.read_header(theirs)
    assert {n: s.spec for n, s in found.items()} == {n: (n, t.shape) for n, t in tensors.items()}
    header, _ = headers.make_header(tmp_path, {name: each.spec for name, each in found.items()})
    (tmp_path / "ours").write_bytes(header + random.numpy().tobytes() * len(tensors))
    for name, tensor in safetensors.torch.load_file(tmp_path / "ours").items():
        assert tensor.dtype == tensors[name].dtype and torch.equal(tensor.view(torch.uint8), random)


@pytest.mark.parametrize(("kind", "file_bytes"), [("tied", 1 << 30), ("experts", 20_000)])
def test_an_export_loads_with_from_pretrained_and_equals_the_trainer(
    job, tmp_path, monkeypatch, kind, file_bytes
):
    monkeypatch.setattr(exporting, "FILE_BYTES", file_bytes)
    RunningStore(job, tmp_path / "store")
    trained, expected = language_model(kind, dtype=torch.float32), {}
    publisher = job.publisher(trained, dtype=torch.bfloat16, transport="auto")
    for version in (1, 2, 3):
        for parameter in trained.parameters():
            parameter.data.view(-1)[version::50] += 1
        publisher.publish(version)
        expected[version] = language_model(kind)
        expected[version].load_state_dict(trained.state_dict())
        eventually(lambda version=version: version in job.client.status().stored_revisions)
    for revision in (2, None):
        out = export(tmp_path / "store", tmp_path / str(revision), revision)
        loaded, info = transformers.AutoModelForCausalLM.from_pretrained(
            out, output_loading_info=True
        )
        assert not any(info.values()) and loaded.dtype == torch.bfloat16
        assert equal(loaded, expected[revision or 3])
        assert (out / INDEX).exists() == (kind == "experts")
        assert loaded.config.architectures == [type(trained).__name__]
        assert (loaded.lm_head.weight is loaded.model.embed_tokens.weight) == (kind == "tied")
        assert open_checkpoint(str(out)).config


def test_an_export_has_the_dtype_that_the_model_has_now(job, tmp_path):
    RunningStore(job, tmp_path / "store")
    language_model().save_pretrained(tmp_path / "base")
    trained = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "base").float()
    job.publisher(trained, transport="auto").publish(1)
    eventually(lambda: job.client.status().stored_revisions)
    out = export(tmp_path / "store", tmp_path / "out")
    assert transformers.AutoModelForCausalLM.from_pretrained(out).dtype == torch.float32


def test_a_store_of_format_1_opens_whole(tmp_path):
    for revision in (7, 8, 9):
        out = export(FORMAT_1, tmp_path / str(revision), revision)
        assert same(safetensors.numpy.load_file(out / "model.safetensors"), arrays(revision))
    out = export(FORMAT_1, tmp_path / "adapter", name="math")
    assert json.loads((out / "adapter_config.json").read_text()) == {"peft_type": "LORA", "r": 2}
    assert same(safetensors.numpy.load_file(out / "adapter_model.safetensors"), arrays(1))


def test_an_export_overwrites_nothing_and_leaves_nothing_if_it_fails(tmp_path):
    store, out = shutil.copytree(FORMAT_1, tmp_path / "store"), tmp_path / "out"
    with pytest.raises(BadStore, match=r"no revision 3 .* Stored revisions: 7, 8, 9\."):
        export(store, out, 3)
    with pytest.raises(BadStore, match=r"no weight set maths\. It has: default, math\."):
        export(store, out, name="maths")
    (tmp_path / "adapter_config.json").write_text('{"r": 4}')
    with pytest.raises(RefitError, match=r"adapter_config\.json exists, and is not"):
        export(store, tmp_path, name="math")
    flip(store / "sets/default/00000009.changes", -1)
    with pytest.raises(BadStore, match=r"00000009\.changes is damaged"):
        export(store, out)
    flip(store / "sets/default/00000009.record")
    with pytest.raises(BadStore, match=r"no newest revision .*00000009\.record is damaged"):
        export(store, out)
    assert not list(out.iterdir())
    export(store, out, 8)
    with pytest.raises(RefitError, match=r"model\.safetensors exists"):
        export(store, out, 7)
    assert same(safetensors.numpy.load_file(out / "model.safetensors"), arrays(8))

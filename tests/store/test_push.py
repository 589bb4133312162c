"""What `kuberefit push` takes and refuses, and that a refusal changes nothing."""

import json
import os
import re
from functools import partial

import huggingface_hub
import pytest
import safetensors.torch
import torch
import torch.distributed.checkpoint as dcp
import transformers

from kuberefit import IncompleteRefit, NotFinite, RefitError, UnsupportedReshard
from kuberefit.store.checkpoints import INDEX, WEIGHTS, BadModel, side_files
from kuberefit.store.keeper import Keeper
from kuberefit.store.opening import open_checkpoint
from kuberefit.store.writing import Upload
from tests.capture.test_arrival import stack
from tests.refit.rig import WAIT, Engine, weights
from tests.store.rig import RunningStore
from tests.store.test_checkpoints import (
    FIRST,
    SECOND,
    entry,
    equal,
    follow,
    language_model,
    push,
    sharded,  # noqa: F401
    with_adapter,
    write_header,
    write_index,
)
from tests.store.test_service import no_room


def save(tensors, path, **metadata):
    path.parent.mkdir(exist_ok=True)
    safetensors.torch.save_file(tensors, path, metadata or None)
    return path


@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_a_diverged_checkpoint_is_pushed_only_on_request(job, tmp_path, value):
    follow(job, model := Engine())
    diverged = weights(1)
    diverged["by_rows"][3, 3] = value
    save(diverged, tmp_path / WEIGHTS)
    with pytest.raises(NotFinite, match=r"in by_rows, so nothing .* --no-require-finite"):
        push(job, tmp_path)
    assert model.untouched and not job.client.status().revision
    push(job, tmp_path, require_finite=False)
    assert not all(each.isfinite().all() for each in model.parameters())


def test_a_checkpoint_with_a_mask_is_pushed(job, tmp_path):
    mask = torch.full((4, 4), -torch.inf).triu(1)
    follow(job, model := torch.nn.ParameterDict({"mask": torch.zeros(4, 4)}))
    push(job, save({"mask": mask}, tmp_path / WEIGHTS))
    assert torch.equal(model["mask"], mask)


def test_a_push_fails_if_the_store_cannot_keep_it_and_works_once_that_can(
    job, tmp_path, monkeypatch
):
    RunningStore(job, tmp_path / "store")
    follow(job, Engine())
    save(weights(1), tmp_path / WEIGHTS)
    with monkeypatch.context() as patch:
        patch.setattr(Upload, "run", no_room)
        with pytest.raises(RefitError, match=r"the store lacks it.* No space left"):
            push(job, tmp_path)
    assert push(job, tmp_path).revision in job.client.status().stored_revisions


@pytest.mark.parametrize("looseness", ["lists too much", "lists too little", "has a copy"])
def test_a_loose_index_gives_what_from_pretrained_loads(job, tmp_path, looseness):
    language_model(seed=1).save_pretrained(tmp_path, max_shard_size="20KB")
    index = json.loads((tmp_path / INDEX).read_text())
    listed, name = index["weight_map"], "model.embed_tokens.weight"
    last = max(listed.values())
    if looseness == "lists too much":
        listed["mtp.fc.weight"] = last
    elif looseness == "lists too little":
        del listed["model.norm.weight"]
    else:
        load = safetensors.torch.load_file
        both = load(tmp_path / last) | {name: load(tmp_path / listed[name])[name]}
        save({name: each.clone() for name, each in both.items()}, tmp_path / last, format="pt")
    (tmp_path / INDEX).write_text(json.dumps(index))
    follow(job, engine := language_model(seed=2))
    push(job, tmp_path)
    assert equal(engine, transformers.AutoModelForCausalLM.from_pretrained(tmp_path))


def test_copies_that_differ_are_refused_until_the_index_names_the_one_that_loaders_take(sharded):  # noqa: F811
    save({"a": torch.zeros(4), "b": torch.ones(4)}, sharded / SECOND)
    with pytest.raises(BadModel, match=f"different copies of 'a'.* put the tensor in {SECOND}"):
        open_checkpoint(str(sharded))
    save({"a": torch.ones(4), "c": torch.ones(4)}, sharded / FIRST)
    write_index(sharded, a=SECOND, c=FIRST)
    assert open_checkpoint(str(sharded)).tensors["a"].path.name == SECOND


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
def test_a_distributed_checkpoint_is_refused_as_parts_until_it_is_consolidated(tmp_path):
    for whole in (False, True):
        options = {"save_distributed": True, "enable_consolidation": whole}
        writer = dcp.HuggingFaceStorageWriter(str(tmp_path / str(whole)), **options)
        dcp.save(weights(1), storage_writer=writer, no_dist=True)
    for named in (tmp_path / "False", *(tmp_path / "False").glob("*.safetensors")):
        with pytest.raises(BadModel, match=r"one rank's parts .* enable_consolidation=True"):
            open_checkpoint(str(named))
    assert open_checkpoint(str(tmp_path / "True")).tensors.keys() == weights(1).keys()

    noted = json.dumps({"w": {"saved_offsets": [4]}})
    renamed = save({"w": torch.ones(4)}, tmp_path / WEIGHTS, DCP_SHARDING_INFO=noted)
    with pytest.raises(BadModel, match="only one rank's part of 'w'"):
        open_checkpoint(str(renamed))


@pytest.mark.parametrize(
    "stem", ["model-rank-{}-part-0", "rank{}", "model{}-mp2", "consolidated.0{}", "tp_rank_0{}"]
)
def test_a_ranks_file_is_refused_as_parts_unless_it_is_renamed(tmp_path, stem):
    parts = [save(weights(1), tmp_path / f"{stem.format(rank)}.safetensors") for rank in (0, 1)]
    for named in (tmp_path, *parts):
        with pytest.raises(BadModel, match=f"one rank's parts .* rename it {WEIGHTS}"):
            open_checkpoint(str(named))
    parts[0].rename(tmp_path / WEIGHTS)
    assert open_checkpoint(str(tmp_path)).tensors


@pytest.mark.parametrize("stem", ["rank0", "model0-mp1", "consolidated.00", "lora_rank16"])
def test_the_file_of_an_only_rank_is_whole(tmp_path, stem):
    assert open_checkpoint(str(save(weights(1), tmp_path / f"{stem}.safetensors"))).tensors


def test_a_folder_of_checkpoints_points_to_them_with_the_last_first(tmp_path):
    for step in (900, 1000):
        save(weights(1), tmp_path / f"checkpoint-{step}" / WEIGHTS)
    with pytest.raises(BadModel, match=r"in it: \S*checkpoint-1000, \S*checkpoint-900\.$"):
        open_checkpoint(str(tmp_path))


def sparse(path):
    path.touch()
    os.truncate(path, 8 << 30)


def odd(name="b", **fields):
    return lambda at: write_header(at / SECOND, {name: entry(offsets=(0, 0), **fields)["b"]})


ODDITIES = {
    f"{INDEX} has 8589934592 bytes": lambda at: sparse(at / INDEX),
    "config.json has 8589934592 bytes": lambda at: sparse(at / "config.json"),
    "tokenizer.json has 8589934592 bytes": lambda at: sparse(at / "tokenizer.json"),
    "config.json is not a file": lambda at: os.mkfifo(at / "config.json"),
    f"{INDEX} puts 'b' in 'xxx": lambda at: write_index(at, b=f"{'x' * 300}.safetensors"),
    f"{SECOND} .* 1 TiB or more": odd(shape=[0, 2**70]),
    f"{SECOND} .* over 8 dims": odd(shape=[999_999] * 400_000),
    f"{SECOND} .*ud800' is not Unicode": odd("\ud800", shape=[0]),
    f"{SECOND} .* at most 1024 characters": odd("x" * 1025, shape=[0]),
    "in parts across the ranks, as '_flat_param'": odd("_flat_param", shape=[0, 1]),
    "in parts across the ranks, as 'b'": lambda at: odd(shape=[0])(at) or write_index(at, a=None),
    "Only torch can read x.bin": lambda at: [each.rename(at / "x.bin") for each in at.iterdir()],
}


@pytest.mark.parametrize("cause", ODDITIES)
def test_an_oversized_or_odd_file_is_refused_by_its_name(sharded, cause):  # noqa: F811
    ODDITIES[cause](sharded)
    with pytest.raises(BadModel, match=cause):
        open_checkpoint(str(sharded))


def test_all_files_of_a_hub_name_are_of_one_commit(tmp_path, monkeypatch):
    """The branch moves on after each look at it."""
    commits, download = ["1" * 40, "2" * 40], huggingface_hub.snapshot_download
    repository = tmp_path / "models--org--tiny"
    (repository / "refs").mkdir(parents=True)
    (repository / "snapshots").mkdir()
    for commit in commits:
        save({"a": torch.ones(4)}, repository / "snapshots" / commit / FIRST)
        write_index(repository / "snapshots" / commit, b=None)
    branch, reached = iter(commits), []

    def moving(*arguments, **options):
        (repository / "refs/main").write_text(next(branch))
        reached.append(download(*arguments, cache_dir=tmp_path, local_files_only=True, **options))
        return reached[-1]

    monkeypatch.setattr(huggingface_hub, "snapshot_download", moving)
    assert open_checkpoint("org/tiny").tensors["a"].path.parent.name == commits[0]
    assert [re.sub(".*/", "", each) for each in reached] == [commits[0]] * 2


@pytest.mark.parametrize(("revision", "commit"), [("", 1), ("@refs/pr/2", 2), ("@" + "3" * 40, 3)])
def test_a_hub_name_may_say_which_revision(tmp_path, monkeypatch, revision, commit):
    repository = tmp_path / "models--org--tiny"
    (repository / "refs/refs/pr").mkdir(parents=True)
    (repository / "snapshots").mkdir()
    (repository / "refs/main").write_text("1" * 40)
    (repository / "refs/refs/pr/2").write_text("2" * 40)
    for digit in "123":
        save({"a": torch.ones(4)}, repository / "snapshots" / (digit * 40) / FIRST)
        write_index(repository / "snapshots" / (digit * 40), b=None)
    cached = partial(huggingface_hub.snapshot_download, cache_dir=tmp_path, local_files_only=True)
    monkeypatch.setattr(huggingface_hub, "snapshot_download", cached)
    assert open_checkpoint(f"org/tiny{revision}").tensors["a"].path.parent.name == str(commit) * 40
    with pytest.raises(BadModel, match="org/tiny@absent is not a folder, and the hub says"):
        open_checkpoint("org/tiny@absent")


def test_a_models_own_code_comes_along_and_no_other_file_does(tmp_path):
    auto_map = {"AutoModel": "modeling.Model", "AutoConfig": "org/other--theirs.Config"}
    (tmp_path / "config.json").write_text(json.dumps({"auto_map": auto_map}))
    (tmp_path / "modeling.py").write_text("from .layers import Block\n")
    for name in ("layers.py", "train.py", "trainer_state.json", "optimizer.pt", "merges.txt"):
        (tmp_path / name).touch()
    for stray in ("chat_template.jinja~", "tokenizer (1).json"):
        (tmp_path / stray).write_text("{}")
    assert side_files(tmp_path).keys() == {"modeling.py", "layers.py", "merges.txt"}


def test_a_push_fails_if_the_store_goes_away_without_it(job, tmp_path, monkeypatch):
    store = RunningStore(job, tmp_path / "store").store
    monkeypatch.setattr(Keeper, "take", lambda *_: store.membership.session.close())
    follow(job, Engine())
    with pytest.raises(RefitError, match="the store lacks it"):
        push(job, save(weights(1), tmp_path / WEIGHTS), timeout=3)


def test_a_push_takes_the_place_of_a_live_trainer_only_on_request(job, tmp_path):
    follow(job, model := Engine())
    trainer = job.trainer(transport="auto")
    trainer.publish(1)
    trainer.wait(1)
    save(weights(9), tmp_path / WEIGHTS)
    with pytest.raises(RefitError, match="--replace"):
        push(job, tmp_path)
    assert model.holds(weights(1))
    push(job, tmp_path, replace=True)
    assert model.holds(weights(9))


def test_a_push_with_a_layer_that_no_pipeline_stage_has_changes_nothing(job, tmp_path):
    stages = [stack(0), stack(2)]
    for rank, stage in enumerate(stages):
        job.receiver(stage, group="g", rank=rank, world_size=2, transport="auto")
    trainer = job.publisher(stack(0, 2), transport="auto")
    trainer.publish(1)
    job.client.wait(1, WAIT, state="staged")
    save(stack(0, 1, 2).state_dict(), tmp_path / WEIGHTS)
    with pytest.raises(UnsupportedReshard, match=r"place for layers\.1\..* Nothing has changed\.$"):
        push(job, tmp_path, replace=True)
    trainer.publish(2)
    assert job.client.wait(2, WAIT, state="staged").revision == 2


def test_a_push_that_an_engine_refuses_changes_nothing(job, tmp_path):
    follow(job, model := Engine())
    trainer = job.trainer(transport="auto")
    trainer.publish(1)
    trainer.wait(1)
    save({"norm": torch.zeros(16)}, tmp_path / WEIGHTS)
    with pytest.raises(IncompleteRefit, match=r"(?s)would stay stale.* Nothing has changed\.$"):
        push(job, tmp_path, replace=True)
    trainer.publish(2)
    assert trainer.wait(2, WAIT).revision == 2 and model.holds(weights(2))


@pytest.mark.parametrize("engine_is_there", [True, False])
def test_an_adapter_that_is_pushed_with_no_name_does_not_keep_the_model_out(
    job, tmp_path, engine_is_there
):
    with_adapter(1).save_pretrained(tmp_path / "adapter")
    (saved := language_model(seed=1)).save_pretrained(tmp_path / "whole")
    engine = language_model(seed=2)
    if engine_is_there:
        follow(job, engine)
    with pytest.raises(RefitError):
        push(job, tmp_path / "adapter", timeout=WAIT if engine_is_there else 1)
    if not engine_is_there:
        with pytest.raises(RefitError, match=r"default is an adapter.* or pass --replace"):
            push(job, tmp_path / "whole")
        follow(job, engine)
    push(job, tmp_path / "whole", replace=not engine_is_there)
    assert equal(engine, saved)

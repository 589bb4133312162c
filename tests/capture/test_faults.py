"""The faults of layout that other systems have had, through the public classes."""

import types

import pytest
import torch
import transformers
from torch import nn

from kuberefit import IncompleteRefit, Shard, UnsupportedReshard
from tests.capture import test_loaders as kinds
from tests.capture.public import Job, same
from tests.capture.rig import addresses_of, cold, model_of, poison, state_of, version


@pytest.fixture
def job():
    with Job() as job:
        yield job


def exact(job, builds, make, as_mapping=False, **options):
    """Three refits of each engine that `builds` give. Returns the last reports."""
    engines = [build() for build in builds]
    receivers = [job.receiver(model, load, **options) for model, load in engines]
    addresses = [addresses_of(model) for model, _ in engines]
    for number in (1, 2, 3):
        job.publish(tensors := make(number))
        reports = [job.update(receiver) for receiver in receivers]
        for build, (model, _), before in zip(builds, engines, addresses, strict=True):
            assert state_of(model) == cold(build, tensors, as_mapping)
            assert before.items() <= addresses_of(model).items()
    return reports


def refused(job, model, load, tensors, error, match, **options):
    before = state_of(model)
    receiver = job.receiver(model, load, **options)
    with pytest.raises(error, match=match):
        job.refit(receiver, tensors)
    assert state_of(model) == before
    assert receiver.version is None


def language_model(tied):
    model = nn.Module()
    model.embed_tokens, model.lm_head = nn.Embedding(10, 4), nn.Linear(4, 10, bias=False)
    if tied:
        model.lm_head.weight = model.embed_tokens.weight
    return poison(model)


TABLES = {"embed_tokens.weight": (10, 4), "lm_head.weight": (10, 4)}


@pytest.mark.parametrize(
    ("tied", "names"),
    [(True, ["embed_tokens.weight"]), (True, ["lm_head.weight"]), (True, TABLES), (False, TABLES)],
)
def test_a_tied_table_travels_once_and_the_head_is_fresh(job, tied, names):
    model = language_model(tied)
    receiver = job.receiver(model)
    for number in (1, 2):
        table = version(number, TABLES)["lm_head.weight"]
        report = job.refit(receiver, dict.fromkeys(names, table))
        assert same(model.lm_head.weight, table)
        assert same(model.embed_tokens.weight, table)
        assert report.wire_bytes == report.needed_bytes == table.nbytes


@pytest.mark.parametrize("head", ["loaded", "skipped", "absent", "renamed"])
def test_an_untied_trainer_into_a_tied_engine_is_refused(job, head):
    model, tensors = language_model(tied=True), version(1, TABLES)
    if head == "absent":
        del model.lm_head
        model.config = types.SimpleNamespace(tie_word_embeddings=True)
    if head == "renamed":
        tensors = {f"policy.{name}": tensor for name, tensor in tensors.items()}

    def load(weights):
        for name, weight in weights:
            if head in ("loaded", "renamed") or "lm_head" not in name:
                model.get_parameter(name.removeprefix("policy.")).data.copy_(weight)

    refused(job, model, load, tensors, UnsupportedReshard, r"ties .*lm_head\.weight")


def test_an_untied_head_with_no_source_is_refused(job):
    tensors = version(1, {"embed_tokens.weight": (10, 4)})
    refused(job, language_model(tied=False), None, tensors, IncompleteRefit, r"lm_head\.weight")


def vocabulary(fills=True):
    model = model_of(table=(104, 4))
    if not fills:
        model.table[101:] = 0

    def load(weights):
        for _, weight in weights:
            model.table[:101].copy_(weight[:101])
            if fills:
                model.table[101:].zero_()

    return model, load


@pytest.mark.parametrize("fills", [True, False])
def test_only_real_rows_arrive_and_the_padding_is_zero(job, fills):
    [report] = exact(job, [lambda: vocabulary(fills)], lambda n: version(n, {"table": (128, 4)}))
    assert report.wire_bytes == report.needed_bytes == 101 * 4 * 4


def test_too_few_rows_are_refused_by_name(job):
    tensors = version(1, {"words": (99, 4)})
    refused(job, *vocabulary(), tensors, UnsupportedReshard, r"words.*\[99, 4\].*table.*\[101, 4\]")


def test_too_few_rows_are_refused_where_the_loader_would_take_them(job):
    model, _ = vocabulary(fills=False)

    def load(weights):
        model.table[: len(weights["table"])].copy_(weights["table"])

    refused(job, model, load, version(1, {"table": (99, 4)}), IncompleteRefit, "table .only a part")


def attention(rank):
    """A head of 3 rows for each of Q, K and V."""
    model = model_of(qkv=(9, 5))

    def load(weights):
        for name, weight in weights:
            head = rank if name == "q" else rank // 2
            model.qkv.data.narrow(0, "qkv".index(name) * 3, 3).copy_(weight.narrow(0, head * 3, 3))

    return model, load


QKV = {"q": (12, 5), "k": (6, 5), "v": (6, 5)}


def test_two_ranks_read_the_same_kv_head(job):
    ranks = [lambda rank=rank: attention(rank) for rank in range(4)]
    reports = exact(job, ranks, lambda number: version(number, QKV))
    assert [report.needed_bytes for report in reports] == [9 * 5 * 4] * 4


def test_a_fused_parameter_that_lacks_a_source_is_refused(job):
    tensors = version(1, {"q": (12, 5), "v": (6, 5)})
    refused(job, *attention(0), tensors, IncompleteRefit, "qkv .only a part")


def experts(slots):
    """`slots` gives each expert's slot on this rank, or -1."""
    model = model_of(w13=(1, 8, 3))
    model.expert_map = slots

    def load(weights):
        for _, weight in weights:
            for expert, halves in enumerate(weight):
                slot = int(model.expert_map[expert])
                for half, rows in enumerate(halves.split(4) if slot >= 0 else ()):
                    model.w13.data[slot].narrow(0, half * 4, 4).copy_(rows)

    return model, load


def only(expert):
    return [0 if other == expert else -1 for other in range(4)]


def test_fused_experts_go_from_ep_2_by_tp_2_to_ep_4():
    full = torch.empty(4, 8, 3)
    engines = [experts(only(rank)) for rank in range(4)]
    with Job(ranks=0) as job:
        receivers = [job.receiver(*engine) for engine in engines]
        publishers = []
        for rank in range(4):
            first, row = rank // 2 * 2, rank % 2 * 2
            halves = [
                Shard(full[first : first + 2, at : at + 2], (first, at, 0), full.shape)
                for at in (row, 4 + row)
            ]
            publishers.append(job.publisher({"gate_up": halves}, rank, 4))
        for number in (1, 2):
            full.copy_(version(number, {"w": full.shape})["w"])
            for publisher in publishers:
                publisher.publish(number)
            for rank, receiver in enumerate(receivers):
                assert receiver.update(number, 120).needed_bytes == full[rank].nbytes
                assert same(engines[rank][0].w13[0], full[rank])


def test_a_half_published_as_the_whole_is_refused(job):
    tensors = version(1, {"gate_up": (4, 4, 3)})
    refused(job, *experts(only(1)), tensors, IncompleteRefit, "w13 .only a part")


def repacking():
    model = model_of(packed=(2, 4, 3))

    def load(weights):
        model.packed.view(6, 4).copy_(weights["w"])
        model.packed.data = model.packed.view(2, 3, 4).transpose(1, 2).contiguous()

    return model, load


def test_an_engine_that_repacks_is_exact_after_three_refits(job):
    exact(job, [repacking], lambda n: version(n, {"w": (6, 4)}), True, self_check=True)


def test_experts_that_move_after_a_version_is_staged_get_their_own_bytes_of_it(job):
    model, load = experts(only(0))
    receiver = job.receiver(model, load)
    tensors = version(0, {"gate_up": (4, 8, 3)})
    job.refit(receiver, tensors)
    for expert in (3, 1):
        model.expert_map[:] = only(expert)
        job.update(receiver)
        assert same(model.w13[0], tensors["gate_up"][expert])


@pytest.mark.parametrize("table", [list, torch.tensor], ids=["list", "tensor"])
@pytest.mark.parametrize("in_place", [True, False])
def test_experts_that_move_are_captured_again(job, table, in_place):
    model, load = experts(table(only(0)))
    receiver = job.receiver(model, load)
    for number, expert in enumerate([0, 3, 3, 1]):
        if in_place:
            model.expert_map[:] = table(only(expert))
        else:
            model.expert_map = table(only(expert))
        tensors = version(number, {"gate_up": (4, 8, 3)})
        job.refit(receiver, tensors)
        assert same(model.w13[0], tensors["gate_up"][expert])


FP8 = torch.float8_e4m3fn


def quantised():
    """The second half of a matrix in blocks of 4 by 4."""
    model = model_of(FP8, weight=(4, 8))
    model.weight_scale_inv = model_of(p=(1, 2)).p

    def load(weights):
        for name, weight in weights:
            getattr(model, name).data.copy_(weight.chunk(2)[1])

    return model, load


def test_fp8_blocks_that_shards_cut_arrive_with_their_scales(job):
    shapes = {"weight": ((8, 8), FP8), "weight_scale_inv": (2, 2)}
    exact(job, [quantised], lambda number: version(number, shapes))


def test_fp8_weights_with_no_scales_are_refused(job):
    tensors = version(1, {"weight": ((8, 8), FP8)})
    refused(job, *quantised(), tensors, IncompleteRefit, "weight_scale_inv")


def test_fp8_weights_whose_scales_the_engine_drops_are_refused(job):
    tensors = version(1, {"weight": ((8, 8), FP8), "weight_scale_inv": (2, 2)})
    model = model_of(torch.bfloat16, weight=(8, 8))
    refused(job, model, None, tensors, UnsupportedReshard, "without weight_scale_inv")


@pytest.mark.parametrize("mode", ["staged", "direct"])
def test_parameters_and_derived_tensors_keep_their_addresses(job, mode):
    model = kinds.Fusing()
    receiver = job.receiver(model, mode=mode)
    shapes = {"q": (3, 4), "norm": (4,), "kv": (6, 4)}
    job.refit(receiver, version(0, shapes))
    graph = {name: getattr(model, name).data for name in ("fused", "keys", "values")}
    for number in (1, 2):
        job.refit(receiver, tensors := version(number, shapes))
        assert same(graph["fused"][:3], tensors["q"])
        assert same(graph["keys"], tensors["q"].t())
        assert same(graph["values"], tensors["kv"][:3].t() * 2)


def two_layers():
    return poison(nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2)))


LAYERS = {"0.weight": (2, 2), "0.bias": (2,), "1.weight": (2, 2), "1.bias": (2,)}
WRAPPED = {
    "_orig_mod.": "_orig_mod.{}.{}",
    "module.": "module.{}.{}",
    "_checkpoint_wrapped_module.": "{}._checkpoint_wrapped_module.{}",
    "base_model.model.": "base_model.model.{}.{}",
    "actor.": "actor.{}.{}",
}


@pytest.mark.parametrize("strict", [False, True])
@pytest.mark.parametrize("prefix", WRAPPED)
def test_wrapped_names_are_matched_or_the_prefix_is_named(job, prefix, strict):
    model, plain = two_layers(), version(1, LAYERS)
    tensors = {WRAPPED[prefix].format(*name.split(".")): t for name, t in plain.items()}
    before = state_of(model)
    receiver = job.receiver(model, model.load_state_dict if strict else None)
    try:
        job.refit(receiver, tensors)
    except IncompleteRefit as error:
        assert f"an extra {prefix!r}" in str(error)
        assert "0.weight" in str(error)
        assert state_of(model) == before
    else:
        assert all(same(tensor, plain[name]) for name, tensor in model.state_dict().items())


def test_an_unmerged_adapter_is_never_dropped(job):
    tensors = version(1, LAYERS | {"0.lora_A.weight": (1, 2), "0.lora_B.weight": (2, 1)})
    with pytest.raises(UnsupportedReshard, match="lora_A"):
        job.refit(job.receiver(two_layers()), tensors)


def test_a_buffer_arrives_and_the_engines_own_survives(job):
    model = model_of(weight=(2, 2))
    model.register_buffer("router_bias", torch.zeros(4))
    model.register_buffer("inv_freq", torch.arange(3.0), persistent=False)
    receiver, weight = job.receiver(model), torch.ones(2, 2)
    for number in (1, 2, 3):
        bias = torch.arange(4.0) + number
        job.refit(receiver, {"weight": weight, "router_bias": bias})
        assert same(model.router_bias, bias)
        assert same(model.inv_freq, torch.arange(3.0))


def mixed(router):
    model = model_of(torch.bfloat16, weight=(2, 2), scalar=())
    model.router = model_of(router, p=(3,)).p
    model.register_buffer("counts", torch.zeros(2, dtype=torch.int64))
    return model, model.load_state_dict


def mixed_version(number):
    tensors = version(number, {"weight": (2, 2), "scalar": ()}, torch.bfloat16)
    return (
        tensors | version(number, {"router": (3,)}) | {"counts": torch.tensor([1, 2**62 + number])}
    )


@pytest.mark.filterwarnings("error:.*lossy")
def test_each_dtype_arrives_bit_for_bit(job):
    exact(job, [lambda: mixed(torch.float32)], mixed_version, as_mapping=True)


def test_a_lossy_cast_is_named(job):
    with pytest.warns(UserWarning, match="from float32 to bfloat16 of 1 tensor: router"):
        exact(job, [lambda: mixed(torch.bfloat16)], mixed_version, as_mapping=True)


def with_a_draft():
    return poison(nn.ModuleDict({"main": nn.Linear(2, 2, False), "draft": nn.Linear(2, 2, False)}))


def test_a_draft_is_updated_if_it_is_published(job):
    model = with_a_draft()
    tensors = version(1, {"main.weight": (2, 2), "draft.weight": (2, 2)})
    job.refit(job.receiver(model), tensors)
    assert same(model.draft.weight, tensors["draft.weight"])


def test_a_draft_with_no_source_is_refused(job):
    tensors = version(1, {"main.weight": (2, 2)})
    refused(job, with_a_draft(), None, tensors, IncompleteRefit, r"draft\.weight(?s:.*)frozen=")


def test_a_frozen_draft_is_untouched(job):
    model = with_a_draft()
    receiver, before = job.receiver(model, frozen=["draft.*"]), model.draft.weight.clone()
    for number in (1, 2):
        tensors = version(number, {"main.weight": (2, 2)})
        job.refit(receiver, tensors)
        assert same(model.main.weight, tensors["main.weight"])
        assert same(model.draft.weight, before)


KINDS = {
    "views": kinds.copying(kinds.VIEWS["rotary"][0]),
    "dtype view": kinds.copying(kinds.VIEWS["smaller dtype"][0]),
    "per block": kinds.copying(lambda w: kinds.per_block(w[2:6])),
    "changes its input": kinds.copying(kinds.COMPUTED["changes its input"]),
    "overlapping": kinds.beside_a_copy(kinds.WORKED["overlapping writes"][0], (8, 6)),
    "exp": kinds.beside_a_copy(kinds.WORKED["exp after the copy"][0], (8, 6)),
    "branch": kinds.beside_a_copy(kinds.BY_VALUE["branch"], (4, 6)),
    "numpy": kinds.beside_a_copy(kinds.through_numpy, (4, 6)),
}


@pytest.mark.parametrize("mode", ["staged", "direct"])
def test_each_kind_of_loader_is_exact_from_a_sharded_trainer(job, mode):
    builds = list(KINDS.values())
    exact(job, builds, lambda n: version(n, kinds.SHAPES), mode=mode, self_check=True)


def test_a_loader_that_branches_on_values_is_still_refused_before_any_write(job):
    model, load = KINDS["branch"]()
    refused(job, model, load, version(1, {"w": (8, 6)}), IncompleteRefit, "plain")


@pytest.mark.parametrize("names", ["checkpoint", "own"])
def test_a_transformers_engine_takes_its_checkpoints_names_and_its_own(job, names):
    from transformers.core_model_loading import revert_weight_conversion

    sizes = {"vocab_size": 16, "hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1}
    config = transformers.MixtralConfig(**sizes, num_attention_heads=2, num_key_value_heads=1)
    model = poison(transformers.MixtralForCausalLM(config))
    receiver = job.receiver(model)
    for number in (1, 2):
        state = version(number, {name: t.shape for name, t in model.state_dict().items()})
        saved = revert_weight_conversion(model, dict(state))
        assert saved.keys() != state.keys()
        job.refit(receiver, saved if names == "checkpoint" else state)
        assert all(same(tensor, state[name]) for name, tensor in model.state_dict().items())

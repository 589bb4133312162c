"""A loader that does more than copy is run again with only the names that it needs for that."""

import warnings

import pytest
import torch
from torch import nn

from kuberefit import RefitError
from kuberefit.errors import InstallFailed
from kuberefit.inference.capture.recipe import ProofFetch
from tests.capture.public import Job
from tests.capture.rig import Staged, assert_exact, cold, model_of, state_of, version

EXPERTS = 6
SHAPES = {f"w{n}": (2, 3) for n in range(EXPERTS)} | {"odd": (4, 3)}
# For each load, the names that it took. A global that only this module's helper names is no part
# of any model.
LOADS = []


def taken(weights):
    LOADS.append(names := [])
    for name, weight in weights:
        names.append(name)
        yield name, weight


def warm_loads(build, shapes):
    """Refit exactly, and return the names of each load in an install that follows the first."""
    assert_exact(build, shapes)
    staged = Staged(*build(), version(0, shapes))
    staged.install(version(1, shapes))
    LOADS.clear()
    staged.install(version(2, shapes))
    return LOADS


def copying_experts(odd=lambda model, w: model.odd.copy_(w), end=lambda model, count: None):
    def build():
        model = model_of(experts=(EXPERTS, 2, 3), odd=(4, 3))

        def load(weights):
            count = 0
            for name, weight in taken(weights):
                count += 1
                if name == "odd":
                    odd(model, weight)
                else:
                    model.experts[int(name[1:])].copy_(weight)
            end(model, count)

        return model, load

    return build


def doubled(model, weight):
    model.odd.copy_(weight * 2)


def derive(model, count=0):
    model.keys = model.odd[:2].t() * 2


def test_a_loader_that_computes_on_one_source_gets_only_that():
    assert warm_loads(copying_experts(doubled), SHAPES) == [["odd"]]


def test_a_loader_that_ends_by_deriving_a_tensor_gets_no_name():
    assert warm_loads(copying_experts(end=derive), SHAPES) == [[]]


def test_a_source_whose_arrival_sets_off_the_work_is_given_too():
    build = copying_experts(lambda model, weight: (model.odd.copy_(weight), derive(model)))
    assert warm_loads(build, SHAPES) == [["odd"]]


def insists(model, count):
    assert count == len(SHAPES), "Some tensors are missing."


NEEDING_ALL = {
    "insists on all": insists,
    "computes with the count": lambda model, count: model.odd.div_(count),
    "keeps the count": lambda model, count: setattr(model, "count", count),
    "derives once all have come": lambda model, count: count == len(SHAPES) and derive(model),
    "clears what has not come": lambda model, count: count < 2 and model.experts.zero_(),
}


@pytest.mark.parametrize("end", NEEDING_ALL.values(), ids=NEEDING_ALL)
def test_a_loader_that_would_act_otherwise_on_fewer_names_gets_all(end):
    assert warm_loads(copying_experts(doubled, end), SHAPES) == [list(SHAPES)]


def test_a_loader_that_clears_a_parameter_first_keeps_its_copies():
    def build():
        model, load = copying_experts(doubled)()
        return model, lambda weights: (model.experts.zero_(), load(weights))

    assert warm_loads(build, SHAPES) == [list(SHAPES)]


def test_the_work_is_divided_by_module():
    def load(weights):
        for name, weight in weights:
            model.get_parameter(name).copy_(weight if name == "1.weight" else -weight)

    model = nn.Sequential(*(nn.Linear(2, 2, bias=False) for _ in range(3)))
    parts = Staged(model, load, model.state_dict()).recipe.reruns
    assert [(part.names, part.writes) for part in parts] == [
        ([name], {name}) for name in ("0.weight", "2.weight")
    ]


def test_a_tensor_with_a_fill_over_a_copy_is_known_as_masked():
    def load(weights):
        model.p.copy_(weights["odd"])[0].zero_()
        model.q.zero_()[:2].copy_(weights["w0"])

    model = model_of(p=(4, 3), q=(4, 3))
    sources = Staged(model, load, version(0, SHAPES)).recipe.sources
    assert sources == {"p": (("odd",), True), "q": (("w0",), False)}


@pytest.mark.parametrize("value", [0, -0.0, 3])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float8_e4m3fn], ids=str)
def test_a_fill_before_the_copies_is_kept_where_they_leave_it(value, dtype):
    def build():
        model = model_of(dtype, p=(6, 4))
        return model, lambda weights: model.p.fill_(value)[1:5, :3].copy_(weights["odd"])

    assert_exact(build, SHAPES, dtype, as_mapping=True)


def projections(shape):
    return {f"{n}.{half}": shape for n in range(EXPERTS) for half in ("gate", "up")}


def writing_twice(write, shape, dtype=torch.float32):
    """Gate and up write one small tensor of their expert."""

    def build():
        model = model_of(dtype, small=(EXPERTS, *shape))
        model.small.fill_(1)

        def load(weights):
            for name, weight in taken(weights):
                write(model.small.data, int(name.partition(".")[0]), weight)

        return model, load

    return build


def test_the_shapes_of_int4_experts_need_no_loader_and_no_warning():
    build = writing_twice(torch.Tensor.__setitem__, (2,), torch.bfloat16)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert warm_loads(build, projections(((2,), torch.int32))) == []


def test_both_of_two_writes_are_pulled_since_the_real_loader_may_swap_them():
    tensors = {name: torch.full((2,), 7.0) for name in projections(())}
    model, load = writing_twice(torch.Tensor.__setitem__, (2,))()
    staged = Staged(model, load, tensors)
    staged.recipe.replay(
        lambda name, box, into: into.copy_(tensors[name]), lambda w: load(reversed(list(w)))
    )
    assert staged.recipe.needs.keys() == tensors.keys() and (model.small == 7).all()


def test_a_lossy_cast_of_a_matrix_of_integers_still_warns():
    model, tensors = model_of(torch.bfloat16, p=(4, 4)), version(0, {"p": (4, 4)}, torch.int32)
    with pytest.warns(UserWarning, match="lossy cast from int32 to bfloat16"):
        Staged(model, None, tensors)


def equal_scales(scales, expert, scale):
    """As vLLM takes the input scales of NVFP4 and FP8 experts."""
    if scales[expert] != 1 and (scales[expert] - scale).abs() > 1e-5:
        raise ValueError("The input scales of gate and up must be equal.")
    scales[expert] = scale


def scales_of(number):
    return {name: torch.tensor(number + int(name[0]) / 8) for name in projections(())}


def test_input_scales_that_are_compared_need_no_loader_while_they_stay():
    build = writing_twice(equal_scales, ())
    model, load = build()
    staged = Staged(model, load, scales_of(2))
    assert not staged.recipe.replayed
    staged.install(scales_of(1) | {name: torch.tensor(1.0) for name in projections(())})
    for number in (2, 3):
        staged.install(scales_of(number))
        assert state_of(model) == cold(build, scales_of(number))
    LOADS.clear()
    staged.install(scales_of(3))
    assert not LOADS


def test_a_version_that_the_loaders_own_check_refuses_is_refused_before_any_write():
    model, load = writing_twice(equal_scales, ())()
    staged = Staged(model, load, scales_of(2))
    staged.install(scales_of(2))
    before = state_of(model)
    with pytest.raises(RefitError, match="must be equal"):
        staged.install(scales_of(3) | {"4.up": torch.tensor(9.0)})
    assert state_of(model) == before


@pytest.mark.parametrize("mode", ["staged", "direct"])
def test_compared_scales_are_read_again_only_when_their_digests_change(mode, monkeypatch):
    def load(weights):
        for name, scale in weights:
            equal_scales(model.small.data, int(name[0]), scale)

    model = model_of(small=(EXPERTS,))
    model.small.fill_(1)
    with Job() as job:
        receiver = job.receiver(model, load, mode=mode)
        for _ in range(2):
            job.refit(receiver, scales_of(2))
        with monkeypatch.context() as patch:
            patch.delattr(ProofFetch, "__call__")
            job.refit(receiver, scales_of(2))
        with pytest.raises(RefitError, match="must be equal"):
            job.refit(receiver, scales_of(2) | {"4.up": torch.tensor(9.0)})
        assert receiver.version == 3


def test_a_question_that_chooses_between_small_tensors_replays_only_those():
    def build():
        model = model_of(odd=(4, 3), scale=())

        def load(weights):
            scales = []
            for name, weight in taken(weights):
                scales.append(weight) if name != "odd" else model.odd.copy_(weight)
            model.scale.copy_(max(scales))

        return model, load

    assert warm_loads(build, {"a": (), "odd": (4, 3), "b": ()}) == [["a", "b"]]


def test_answers_that_only_together_change_the_copies_fail_the_install_before_any_write():
    def load(weights):
        low = [bool(weights[name] > 0) for name in "ab"]
        model.p.copy_(weights["odd"][2:] if low == [False, True] else weights["odd"][:2])

    def signs(a, b):
        return version(a, {"odd": (4, 3)}) | {
            "a": torch.tensor(a),
            "b": torch.tensor(b),
        }

    model = model_of(p=(2, 3))
    staged = Staged(model, load, signs(1, 1))
    staged.install(signs(1, 1))
    before = state_of(model)
    with pytest.raises(InstallFailed, match="model is intact"):
        staged.install(signs(0, 1))
    assert state_of(model) == before and staged.recipe.stale()
    Staged(model, load, signs(0, 1), distrust=staged.recipe.disproved).install(signs(0, 1))
    assert torch.equal(model.p, signs(0, 1)["odd"][2:])

"""A diverged step is refused with no option set, and Inf that is there on purpose passes."""

import pytest
import torch
from torch import inf, nan

from kuberefit import NotFinite
from kuberefit.trainer import values
from tests.refit.rig import WAIT, eventually, weights

SNAPSHOTS = pytest.mark.parametrize("snapshot", [True, False, "device"])


def causal(base=None):
    base = torch.zeros(4, 4) if base is None else base
    return base.masked_fill(torch.ones(4, 4, dtype=torch.bool).triu(1), -inf)


def with_value(value, dtype=torch.float32):
    return torch.tensor([1.0, value, 2.0, 3.0]).to(dtype)


def holder(full):
    return torch.nn.ParameterDict({name: torch.zeros_like(each) for name, each in full.items()})


@SNAPSHOTS
@pytest.mark.parametrize("values", [[nan], [inf], [-inf, -inf]], ids=str)
def test_a_step_that_diverges_beside_a_mask_is_refused_and_the_engine_serves_on(
    job, snapshot, values
):
    full = {"mask": causal(), "weight": torch.arange(4.0)}
    publisher, model = job.publisher(full, snapshot=snapshot), holder(full)
    receiver = job.receiver(model)
    publisher.publish(1)
    receiver.update(1, WAIT)
    publisher.wait(1, WAIT)
    assert job.client.status().warning is None
    full["weight"][: len(values)] = torch.tensor(values)
    for call in (publisher.publish, lambda version: receiver.update(version, WAIT)):
        with pytest.raises(NotFinite, match=r"NaN or Inf in weight,.*require_finite=False"):
            call(2)
    assert torch.equal(model["weight"], torch.arange(4.0)) and torch.equal(model["mask"], causal())


@pytest.mark.parametrize(
    "tensor",
    [
        causal(),
        causal(torch.arange(16.0).view(4, 4)),
        causal().to(torch.float8_e5m2),
        torch.tensor([0.0, 0.0, -inf]).half(),
        torch.tensor(inf),
    ],
    ids=["a mask", "a mask with biases", "in 8 bits", "one banned token", "a bound"],
)
def test_inf_that_was_set_on_purpose_passes_in_a_first_version(job, tensor):
    job.publisher({"tensor": tensor}).publish(1)
    assert job.client.wait(1, WAIT, state="committed").version == 1


@pytest.mark.parametrize(
    "tensor",
    [
        with_value(nan),
        with_value(inf, torch.bfloat16),
        with_value(-inf, torch.float64),
        with_value(nan, torch.float8_e4m3fn),
        with_value(inf, torch.complex64),
        causal().fill_diagonal_(nan),
        causal().fill_diagonal_(inf),
    ],
    ids=lambda tensor: f"{tensor.dtype} {tensor.flatten()[:2].tolist()}",
)
def test_a_trainer_that_starts_from_diverged_weights_is_refused_each_time(job, tensor):
    publisher = job.publisher({"tensor": tensor})
    for version in (1, 2):
        with pytest.raises(NotFinite, match="in tensor,"):
            publisher.publish(version)


def test_a_buffer_may_start_with_any_inf_but_never_gets_a_nan(job):
    model = torch.nn.Linear(2, 2)
    model.register_buffer("least", with_value(inf))
    publisher = job.publisher(model)
    publisher.publish(1)
    model.least[0] = inf
    publisher.publish(2)
    model.least[2] = nan
    with pytest.raises(NotFinite, match="in least,"):
        publisher.publish(3)


def test_a_new_cut_of_the_tiles_forgets_neither_the_masks_nor_the_finite_tensors(job):
    full = weights(1)
    full["by_columns"][0, 7:9] = -inf  # The engine's cut leaves one of these in each tile.
    publisher = job.publisher(full)
    job.engine(0, 2, group="g")
    job.engine(1, 2, group="g")
    publisher.publish(1)
    job.client.wait(1, WAIT, state="staged")
    eventually(lambda: publisher._rank._edges.cuts)
    sound = full["by_rows"].clone()
    full["by_rows"][0, :2] = -inf
    with pytest.raises(NotFinite, match="Inf in by_rows, and"):
        publisher.publish(2)
    full["by_rows"].copy_(sound)
    publisher.publish(3)
    job.client.wait(3, WAIT, state="staged")


def test_a_mask_that_stays_as_it_is_gets_read_a_second_time_only_once(job, monkeypatch):
    publisher = job.publisher({"mask": causal()})
    publisher.publish(1)
    monkeypatch.delattr(values, "_wire")
    publisher.publish(2)
    assert job.client.wait(2, WAIT, state="committed").version == 2


@pytest.mark.parametrize(
    ("dtype", "value"),
    [
        (torch.float16, 7e4),
        (torch.float16, -7e4),
        (torch.bfloat16, 3.4e38),
        (torch.float8_e4m3fn, 500),
        (torch.float8_e5m2, -7e4),
    ],
    ids=str,
)
def test_a_cast_that_overflows_is_refused_and_the_tensor_can_go_uncast(job, dtype, value):
    full = {"large": torch.tensor([0, value, value], dtype=torch.float32), "small": torch.ones(2)}
    with (
        job.publisher(full, dtype=dtype) as publisher,
        pytest.raises(NotFinite, match=r"large has the value .* overflows .*returns None"),
    ):
        publisher.publish(1)
    job.publisher(full, dtype=lambda name: None if name == "large" else dtype).publish(1)
    model = holder({"large": full["large"], "small": full["small"].to(dtype)})
    job.receiver(model).update(1, WAIT)
    assert torch.equal(model["large"], full["large"])


@pytest.mark.parametrize(
    ("dtype", "value"),
    [
        (torch.float16, -1e9),
        (torch.bfloat16, torch.finfo(torch.float32).min),
        (torch.float8_e4m3fn, 460),
    ],
    ids=["a mask", "the least number", "rounded to the largest"],
)
def test_a_cast_may_round_a_value_and_make_a_mask_infinite(job, dtype, value):
    job.publisher({"w": torch.tensor([0.0, value, value])}, dtype=dtype).publish(1)
    assert job.client.wait(1, WAIT, state="committed").version == 1

import json
import subprocess
import sys
from xml.etree import ElementTree

import pytest
import torch

from benchmarks import plot
from kuberefit.cli.bench import baselines, suite
from kuberefit.cli.bench.ranks import ShardedTrainer
from kuberefit.cli.bench.rounds import Method, Sample, Side, local_ranks, take_turns
from kuberefit.cli.bench.workload import Workload
from kuberefit.errors import RefitError


def bench(*arguments):
    command = [sys.executable, "-m", "kuberefit", "bench", *arguments]
    return subprocess.run(command, capture_output=True, text=True)


def labels(svg):
    return [element.text for element in ElementTree.parse(svg).getroot()]


@pytest.fixture(scope="module")
def report():
    result = bench("--megabytes", "2", "--rounds", "1", "--json")
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout)


def test_every_method_moves_the_bytes_that_the_engine_needs(report):
    methods = report["methods"]
    assert list(methods) == [method.name for method in suite.methods("auto")]
    assert all(sample["seconds"] > 0 for sample in methods.values())
    assert report["changed_percent"] == 100
    needed = methods["bare transport"]["wire_bytes"]
    assert report["model_bytes"] <= needed < 1.01 * report["model_bytes"]
    for name in ("kuberefit, direct", "kuberefit, staged", "safetensors in memory", "bare gloo"):
        assert methods[name]["wire_bytes"] == needed
    assert methods["kuberefit, sidecars"]["wire_bytes"] == report["model_bytes"]
    assert methods["kuberefit, staged"]["transport"] == "nixl"


def test_the_tables_and_the_plot_show_the_results(report, tmp_path):
    methods, stages = suite.tables({k: Sample(**v) for k, v in report["methods"].items()})
    assert [row[0] for row in methods[1:]] == list(report["methods"])
    assert {"pull", "install"} <= set(stages[0]) and len(stages) == 4
    plot.write({"dense": {"measured": report}}, tmp_path)
    shown = labels(tmp_path / "refit.svg")
    assert "kuberefit, staged, 100% changed" in shown and "plain copy, engine" not in shown


def test_the_sweep_is_plotted_with_the_share_on_a_log_axis(tmp_path):
    methods = {name: {"seconds": 0.3} for name in ("ours", "whole", "theirs")}
    points = [{"changed_percent": share, "methods": methods} for share in (1, 10, 100)]
    plot.write({"sweep": {"measured": {"model_bytes": 10**6, "points": points}}}, tmp_path)
    x = {each.text: each.get("x") for each in ElementTree.parse(tmp_path / "sweep.svg").getroot()}
    assert float(x["1%"]) + float(x["100%"]) == pytest.approx(2 * float(x["10%"]))
    assert {*methods, "300 ms"} <= x.keys()


def test_the_heading_shows_the_changed_share():
    result = bench("--megabytes", "2", "--rounds", "1", "--changed", "0.5")
    assert result.returncode == 0, result.stderr
    assert result.stdout.startswith("2 MB, 0.5% changed, medians of 1.")


@pytest.mark.parametrize("percent", ["-1", "100.5", "nan", "inf"])
def test_a_share_that_is_no_percentage_is_refused(percent):
    result = bench("--changed", percent)
    assert result.returncode == 2 and "not a percentage from 0 to 100" in result.stderr


def flat(trainer):
    return torch.cat([tensor.view(-1) for _, tensor in trainer.held.values()])


@pytest.mark.parametrize("percent", [0, 0.5, 30, 100])
def test_each_step_changes_the_stated_share_by_a_little(percent):
    trainer = ShardedTrainer(0, 2, Workload.of(4, percent))
    for _ in range(3):
        before = flat(trainer)
        trainer.step()
        after = flat(trainer)
        assert 100 * (before != after).double().mean() == pytest.approx(percent, abs=0.002)
        assert after.isfinite().all() and torch.allclose(before, after, rtol=0.02)


class Watcher(Side):
    """Gives as its bytes the most elements that have changed between two of its refits."""

    def __init__(self, trainer):
        self.trainer, self.last, self.most = trainer, None, 0

    def refit(self, version, start):
        now = flat(self.trainer)
        if self.last is not None:
            self.most = max(self.most, int((now != self.last).sum()))
        self.last = now
        return Sample(wire_bytes=self.most)


class SlowToWarm(Method):
    def warm_ups(self, sparse):
        return 3


def test_methods_that_take_turns_each_see_one_step_between_their_versions():
    workload, sides = Workload.of(2, 3), (Watcher, Side)
    methods = [Method("quick", sides, floor=True), SlowToWarm("slow", sides, floor=True)]
    with local_ranks(workload) as ranks:
        results = take_turns(methods, ranks, 2, print)
    for sample in results.values():
        assert sample.wire_bytes == pytest.approx(0.03 * workload.nbytes / 2, rel=0.01)


@pytest.mark.parametrize("own_model", [False, True])
def test_a_method_that_moves_nothing_is_caught_after_one_that_works(own_model):
    methods = [baselines.SAFETENSORS, Method("doing nothing", own_model=own_model)]
    with (
        local_ranks(Workload.of(1, 0.5)) as ranks,
        pytest.raises(RefitError, match="After doing nothing, the engine's weights are wrong"),
    ):
        take_turns(methods, ranks, 1, print)


def test_the_default_workload_has_618_megabytes():
    assert Workload.of(618) == Workload() and round(Workload().nbytes / 1e6) == 618


def test_a_model_that_does_not_fit_is_refused_with_a_size_that_does():
    with pytest.raises(RefitError, match=r"needs .* MB of memory.*Try --megabytes \d+"):
        suite.require_room(Workload.of(10**7))

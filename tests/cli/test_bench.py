import json
import subprocess
import sys
from xml.etree import ElementTree

import pytest

from benchmarks import plot
from kuberefit.errors import RefitError
from kuberefit.tools.bench import suite
from kuberefit.tools.bench.method import Method, Sample
from kuberefit.tools.bench.rounds import local_ranks, take_turns
from kuberefit.tools.bench.workload import Workload


def bench(*arguments):
    command = [sys.executable, "-m", "kuberefit", "bench", *arguments]
    return subprocess.run(command, capture_output=True, text=True)


@pytest.fixture(scope="module")
def report():
    result = bench("--megabytes", "2", "--rounds", "1", "--json")
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout)


def test_every_method_moves_the_bytes_that_the_engine_needs(report):
    methods = report["methods"]
    assert list(methods) == [method.name for method in suite.methods("auto")]
    assert all(sample["seconds"] > 0 for sample in methods.values())
    needed = methods["bare transport"]["wire_bytes"]
    assert report["model_bytes"] <= needed < 1.01 * report["model_bytes"]
    for name in ("kuberefit, direct", "kuberefit, staged", "safetensors in memory", "bare gloo"):
        assert methods[name]["wire_bytes"] == needed
    assert methods["kuberefit, sidecars"]["wire_bytes"] == report["model_bytes"]
    assert methods["kuberefit, staged"]["transport"] == "nixl"


def test_the_tables_and_the_plot_show_the_results(report):
    methods, stages = suite.tables({k: Sample(**v) for k, v in report["methods"].items()})
    assert [row[0] for row in methods[1:]] == list(report["methods"])
    assert {"pull", "install"} <= set(stages[0]) and len(stages) == 4
    labels = [element.text for element in ElementTree.fromstring(plot.draw(report["methods"]))]
    assert "kuberefit, staged" in labels and "plain copy, engine" not in labels


def test_a_method_that_leaves_the_engine_stale_gets_no_figure():
    with local_ranks(Workload.of(1)) as ranks, pytest.raises(RefitError, match="are wrong"):
        take_turns([Method("doing nothing")], ranks, 1, print)


def test_the_default_workload_has_618_megabytes():
    assert Workload.of(618) == Workload() and round(Workload().nbytes / 1e6) == 618


def test_a_model_that_does_not_fit_is_refused_with_a_size_that_does():
    with pytest.raises(RefitError, match=r"needs .* MB of memory.*Try --megabytes \d+"):
        suite.require_room(Workload.of(10**7))

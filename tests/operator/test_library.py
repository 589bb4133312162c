"""The injected library, in Pythons that have no kuberefit. tests/cluster has it in a pod."""

import json
import os
import subprocess
import sys
from contextlib import ExitStack
from importlib.metadata import version
from pathlib import Path

import pytest
import torch

import kuberefit
from kuberefit.cli.library import NEEDED
from tests.support import stock
from tests.support.control_plane import eventually, free_ports
from tests.support.programs import ROOT

OLDEST_PROTOBUF = ROOT / ".venv/protobuf"


@pytest.fixture(scope="module")
def volume(tmp_path_factory):
    return stock.fill_volume(tmp_path_factory.mktemp("library"))


@pytest.fixture
def image(volume, tmp_path):
    """A function that evaluates an expression in the image, and the image's site-packages."""
    python, packages = stock.new_python(tmp_path / "venv")

    def evaluate(expression, before="", **variables):
        code = f"import os, sys; {before or 'pass'}; print(repr({expression}))"
        env = stock.injected(volume, **variables)
        done = subprocess.run(
            [python, "-c", code], env=env, capture_output=True, text=True, cwd="/"
        )
        assert (done.returncode, done.stderr) == (0, "")
        return eval(done.stdout)

    return evaluate, packages


def write(file, text=""):
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_text(text)
    return file


def test_engines_find_the_plugins_and_the_release(image, volume):
    evaluate, _ = image
    plugins = (
        "[e.load().__name__ for e in m.entry_points(name='kuberefit') if 'engines' in e.value]"
    )
    found = evaluate(
        f"(sorted({plugins}), m.version('kuberefit'), kuberefit.__path__)",
        "import importlib.metadata as m, kuberefit",
    )
    names = ["register_sglang", "register_vllm"]
    assert found == (names, version("kuberefit"), [str(volume / "first/kuberefit")])


def test_a_volume_can_be_filled_again_as_after_a_nodes_restart(volume):
    stock.fill_volume(volume)


def test_the_images_python_path_and_sitecustomize_still_count_also_in_a_child(image, tmp_path):
    evaluate, packages = image
    one, two = tmp_path / "with space", tmp_path / "$two"
    for folder in (one, two, packages):
        write(folder / "module.py", f"where = {str(folder)!r}")
    write(two / "sitecustomize.py", "import module, sys; sys.runs = [module.where]")
    inside = (
        "(module.where, sys.runs, sitecustomize.__file__, os.environ['PYTHONPATH'].split(':')[1:])"
    )
    imports = "import os, sys, module, sitecustomize, kuberefit, subprocess"
    child = (
        f"eval(subprocess.check_output([sys.executable, '-c', {f'{imports}; print({inside})'!r}]))"
    )
    expected = (str(one), [str(one)], str(two / "sitecustomize.py"), [str(one), str(two)])
    assert evaluate(f"[{inside}, {child}]", imports, PYTHONPATH=f"{one}:{two}") == [expected] * 2


def test_an_image_with_no_python_path_does_not_get_its_working_folder_as_one(image, volume):
    evaluate, _ = image
    assert evaluate("(os.environ['PYTHONPATH'], '/' in sys.path)") == (f"{volume}/first", False)


def test_a_package_is_added_only_where_the_image_lacks_it(image, volume):
    evaluate, packages = image
    own = write(packages / "google/protobuf/__init__.py")
    found = evaluate(
        "(google.protobuf.__file__, find_spec('google._upb'), xxhash.__file__)",
        "import google.protobuf, xxhash; from importlib.util import find_spec",
    )
    assert found == (str(own), None, str(volume / "last/xxhash/xxhash/__init__.py"))


@pytest.mark.parametrize(("release", "keeps"), [(version("kuberefit"), True), ("0.2.0", False)])
def test_an_image_keeps_its_own_kuberefit_if_that_is_the_sidecars_release(image, release, keeps):
    evaluate, packages = image
    write(packages / "kuberefit/__init__.py", "own = True")
    record = packages / f"kuberefit-{release}.dist-info"
    write(record / "METADATA", f"Name: kuberefit\nVersion: {release}\n")
    write(record / "entry_points.txt", "[sglang.srt.plugins]\nkuberefit = kuberefit:own\n")
    found = evaluate(
        "(hasattr(kuberefit, 'own'), [e.attr for e in entry_points(group='sglang.srt.plugins')])",
        "import kuberefit; from importlib.metadata import entry_points",
    )
    assert found == (keeps, ["own" if keeps else "register_sglang"])


@pytest.mark.parametrize(
    ("listed", "vllm", "sglang"),
    [
        (None, None, None),
        ("", "kuberefit", ""),
        ("mine", "mine,kuberefit", "mine,kuberefit"),
        ("kuberefit,mine", "kuberefit,mine", "kuberefit,mine"),
    ],
)
def test_a_list_of_plugins_that_would_leave_ours_out_is_extended(image, listed, vllm, sglang):
    evaluate, _ = image
    names = ("VLLM_PLUGINS", "SGLANG_PLUGINS")
    variables = {} if listed is None else dict.fromkeys(names, listed)
    assert evaluate(f"tuple(map(os.environ.get, {names}))", **variables) == (vllm, sglang)


ENGINE = """
import json, sys, numpy, torch
before = set(sys.modules)
import google.protobuf, kuberefit
model = torch.nn.Linear(64, 64, bias=False)
with kuberefit.Receiver(model) as receiver:
    for version in (1, 2):
        path = receiver.update(version).install_path
        print(json.dumps([path, model.weight.tolist()]), flush=True)
print(json.dumps([google.protobuf.__version__, sorted(set(sys.modules) - before)]))
"""


def test_a_rank_with_a_sidecar_imports_little_and_takes_patches_on_the_oldest_protobuf(
    volume, tmp_path
):
    python, _ = stock.new_python(tmp_path / "venv")
    packages = stock.link_packages(Path(sys.prefix), tmp_path / "packages", stock.NOT_IN_TORCH)
    socket = tmp_path / "agent.sock"
    model = torch.nn.Linear(64, 64, bias=False).requires_grad_(False)
    with ExitStack() as stack:

        def start(command, env):
            process = subprocess.Popen(command, env=env, stdout=subprocess.PIPE, cwd=tmp_path)
            stack.enter_context(process)
            stack.callback(process.kill)
            return process

        address = stack.enter_context(kuberefit.Rendezvous()).address
        flags = [f"--socket={socket}", "--http-host=127.0.0.1", f"--http-port={free_ports(1)[0]}"]
        path = os.pathsep.join(filter(None, [str(OLDEST_PROTOBUF), os.environ.get("PYTHONPATH")]))
        env = os.environ | {"KUBEREFIT_RENDEZVOUS": address, "PYTHONPATH": path}
        start([sys.executable, "-m", "kuberefit", "agent", *flags], env)
        eventually(socket.exists, "the sidecar")
        env = stock.injected(volume, PYTHONPATH=f"{OLDEST_PROTOBUF}:{packages}")
        engine = start([python, "-c", ENGINE], env | {"KUBEREFIT_RENDEZVOUS": f"unix://{socket}"})
        publisher = stack.enter_context(kuberefit.Publisher(model, rendezvous=address))
        for number in (1, 2):
            model.weight[3, 5] = number
            publisher.publish(number)
            install_path, weights = json.loads(engine.stdout.readline())
            assert weights == model.weight.tolist()
        protobuf, modules = json.loads(engine.stdout.readline())
    assert (install_path, protobuf) == ("patch", "5.29.6")
    outside = {name.partition(".")[0] for name in modules} - sys.stdlib_module_names
    ours = {"kuberefit", *(name.partition(".")[0] for name in NEEDED)}
    # torch imports more of itself, and of what it needs, as it is used.
    assert outside - {"torch", "numpy", "sympy", "mpmath"} <= ours
    unwanted = ("agent.loop", "agent.machines", "net.mover", "net.fetch", "rendezvous", "trainer")
    assert not {f"kuberefit.{name}" for name in unwanted} & set(modules)

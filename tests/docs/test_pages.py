"""The README's and the manual's code runs as written, as far as it can with no cluster or GPU."""

import os
import re
import shlex
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import pytest
import torch
import yaml
from safetensors.torch import load_file, save_file

import kuberefit
from kuberefit.cli import COMMANDS
from kuberefit.net.address import Address
from kuberefit.rendezvous.client import RendezvousClient
from kuberefit.rendezvous.spec import admit
from tests.docs.pages import PAGES, block, blocks
from tests.refit.rig import eventually
from tests.support.programs import ROOT
from tests.trainers import adapters


def shell(script, folder):
    path = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
    command = ["bash", "-ec", f"trap 'kill $(jobs -p) 2>/dev/null || true' EXIT\n{script}\nwait"]
    return subprocess.check_output(command, cwd=folder, env=os.environ | {"PATH": path}, text=True)


def opened(stack, cls, *arguments, **options):
    return stack.enter_context(cls(*arguments, **options))


# The tests of the engines and the frameworks have the calls that need those.
ELSEWHERE = re.compile(r"^(from|import) (vllm|sglang|trl|ray|kuberefit.frameworks)\b", re.M)


@pytest.mark.parametrize("code", [b for b in blocks("python") if not ELSEWHERE.search(b.values[0])])
def test_a_python_block_runs_as_written(code, monkeypatch):
    names = {"kuberefit": kuberefit, "model": torch.nn.Linear(2, 2), "train_step": lambda: None}
    names["step"], names["draft_model"] = 1, names["model"]
    if "peft_model" in code:
        names["peft_model"] = adapters.trained("lora")
    with ExitStack() as stack:
        rendezvous = stack.enter_context(kuberefit.Rendezvous())
        monkeypatch.setenv("KUBEREFIT_RENDEZVOUS", rendezvous.address)
        engine, taken = torch.nn.Linear(2, 2, dtype=torch.bfloat16), None
        if "publisher.wait(" in code and "Receiver" not in code:
            receiver = stack.enter_context(kuberefit.Receiver(engine))
            taken = stack.enter_context(ThreadPoolExecutor()).submit(receiver.update, 3, 60)
        # An agent that stayed open would go on redialling, beside all later tests.
        for cls in (kuberefit.Publisher, kuberefit.Receiver):
            monkeypatch.setattr(kuberefit, cls.__name__, partial(opened, stack, cls))
        exec(code, names)
        if taken:
            assert taken.result() and torch.equal(engine.weight, names["model"].weight.bfloat16())


def test_the_commands_for_no_cluster_start_a_job(tmp_path):
    with TemporaryDirectory(dir="/dev/shm") as own:
        commands = block("cat > refitjob.yaml").replace("/dev/shm", own) + "kill %1 %2"
        assert "trainer" in shell(commands, tmp_path).lower()


def test_the_refitjob_of_the_readme_is_admitted():
    (manifest,) = re.findall("<<END\n(.*?)END\n", PAGES[0].read_text(), re.S)
    assert admit(yaml.safe_load(manifest))["inference"]["engine"] == "vllm"


@pytest.mark.parametrize(
    "code", [b for b in blocks("yaml") if b.values[0].startswith(("spec:", "apiVersion:"))]
)
def test_a_part_of_a_refitjob_is_admitted(code):
    part = yaml.safe_load(code)
    spec = admit({"apiVersion": "kuberefit.dev/v1alpha1", "kind": "RefitJob", **part})
    assert spec.keys() >= part["spec"].keys()


def test_the_command_for_a_plan_gives_one(tmp_path):
    assert "link" in shell(block("kuberefit plan"), tmp_path).lower()


def test_the_commands_of_the_store_move_a_checkpoint_to_an_engine_and_back(tmp_path):
    trained, engine = torch.nn.Linear(64, 64).state_dict(), torch.nn.Linear(64, 64)
    (folder := tmp_path / "checkpoints/step-400").mkdir(parents=True)
    save_file(trained, folder / "model.safetensors")
    with ExitStack() as stack:
        address = stack.enter_context(kuberefit.Rendezvous()).address
        (tmp_path / "job.address").write_text(address)
        command = [sys.executable, "-m", *shlex.split(block("kuberefit store"))]
        stack.callback(stack.enter_context(subprocess.Popen(command, cwd=tmp_path)).terminate)
        client = stack.enter_context(RendezvousClient(Address.parse(address)))
        eventually(lambda: client.fleet().stores)
        receiver = stack.enter_context(kuberefit.Receiver(engine, rendezvous=address))
        stack.enter_context(ThreadPoolExecutor()).submit(receiver.update, 1, 120)
        for beginning in ("kuberefit push", "kuberefit export", "flock"):
            shell(block(beginning), tmp_path)
    shell("kuberefit export backup again", tmp_path)
    files = (tmp_path / each / "model.safetensors" for each in ("checkpoints/best", "again"))
    for weights in (engine.state_dict(), *map(load_file, files)):
        torch.testing.assert_close(weights, trained, rtol=0, atol=0)


@pytest.mark.parametrize("name", COMMANDS)
def test_help_has_an_example_and_every_flag_that_a_page_uses_and_imports_no_torch(name):
    command = [sys.executable, "-X", "importtime", "-m", "kuberefit", name, "--help"]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    assert re.search(r"Examples?:", result.stdout)
    assert not re.search(r"\| +(torch|grpc|kubernetes)$", result.stderr, re.M)
    for page in PAGES:
        for line in re.findall(rf"(?:^|`)kuberefit {name}\b([^`\n]*)", page.read_text(), re.M):
            for flag in (word for word in shlex.split(line) if word.startswith("--")):
                assert flag in result.stdout, f"{page.name} uses {flag}"


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_links_and_make_targets_exist(page):
    text = page.read_text()
    for file, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", text):
        target = page.parent / file if file else page
        assert target.exists()
        headings = re.findall(r"^#+ (.*)", target.read_text(), re.M)
        assert not anchor or anchor in [
            re.sub(r"[^\w-]", "", h.lower().replace(" ", "-")) for h in headings
        ]
    for target in set(re.findall(r"(?:^|`)make ([a-z][\w.-]*\w)", text, re.M)):
        subprocess.run(["make", "--dry-run", target], cwd=ROOT, check=True, capture_output=True)

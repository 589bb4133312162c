"""A user's program, written from the manual of kuberefit 0.2.0, with the names that it added.

If it fails, a change has broken somebody's code: repair kuberefit. It runs in an empty folder.
"""

import os
import shlex
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

import peft
import torch
from safetensors.torch import load_file, save_file

import kuberefit

SPEC = """
apiVersion: kuberefit.dev/v1alpha1
kind: RefitJob
spec:
  inference: {maxUnavailable: 1}
"""


def command(line):
    return [sys.executable, "-m", "kuberefit", *shlex.split(line)]


def start(stack, line, ready):
    stack.callback(stack.enter_context(subprocess.Popen(command(line))).terminate)
    until(ready)


def until(condition):
    deadline = time.monotonic() + 240
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def same(one, other):
    torch.testing.assert_close(one, other, rtol=0, atol=0)


def a_teacher_takes_patches():
    teacher, serving = torch.nn.Linear(256, 256), torch.nn.Linear(256, 256)
    with (
        kuberefit.Publisher(teacher, name="teacher", delta=True) as publisher,
        kuberefit.Receiver(serving, name="teacher") as receiver,
        kuberefit.Client() as client,
    ):
        for version in (1, 2, 3):
            teacher.weight.data[version, 0] += 1
            publisher.publish(version)
            report = receiver.update(version)
        client.wait(3, name="teacher")
        assert client.status().weight_sets["teacher"].version == 3
    assert report.install_path in ("patch", "mixed") and report.wire_bytes < 4096
    same(serving.state_dict(), teacher.state_dict())


def an_adapter_goes_alone():
    def with_adapters():
        torch.manual_seed(0)
        config = peft.LoraConfig(r=2, target_modules=["0"])
        model = peft.get_peft_model(torch.nn.Sequential(torch.nn.Linear(8, 8)), config, "math")
        model.add_adapter("code", config)
        return model

    trainer, engine = with_adapters(), with_adapters()
    trainer.base_model.model[0].lora_B["math"].weight.data.normal_()
    with (
        kuberefit.Publisher(trainer, name="math", adapter="math") as math,
        kuberefit.Publisher(trainer, name="code", adapter="code") as code,
        kuberefit.Receiver(engine, name="math") as takes_math,
    ):
        math.publish(1)
        code.publish(1)
        takes_math.update(1)
    same(engine.state_dict(), trainer.state_dict())


def checkpoints_are_pushed_pinned_and_exported(client):
    engine, steps = torch.nn.Linear(8, 8), [torch.nn.Linear(8, 8).state_dict() for _ in range(2)]
    with kuberefit.Receiver(engine) as receiver, ThreadPoolExecutor() as pool:
        for version, weights in enumerate(steps, 1):
            (folder := Path(f"checkpoints/step-{version}")).mkdir(parents=True)
            save_file(weights, folder / "model.safetensors")
            taken = pool.submit(receiver.update, version, 240)
            subprocess.run(command(f"push {folder} --rendezvous-file job.address"), check=True)
            until(lambda taken=taken: taken.result().revision in client.status().stored_revisions)
            same(engine.state_dict(), weights)
        Path("refitjob.yaml").write_text(SPEC + "  pinRevision: 1\n")
        until(receiver.update)
        same(engine.state_dict(), steps[0])
    subprocess.run(command("export versions/grpo checkpoints/best --revision 1"), check=True)
    same(load_file("checkpoints/best/model.safetensors"), steps[0])


with ExitStack() as stack:
    socket = Path(stack.enter_context(tempfile.TemporaryDirectory(dir="/dev/shm")), "agent.sock")
    Path("refitjob.yaml").write_text(SPEC)
    rendezvous = "rendezvous --spec refitjob.yaml --address-file job.address --host 127.0.0.1"
    start(stack, rendezvous, Path("job.address").exists)
    start(stack, f"agent --rendezvous-file job.address --socket {socket}", socket.exists)
    store = "store versions/grpo --revisions 10 --rendezvous-file job.address"
    start(stack, store, Path("versions/grpo").exists)
    os.environ["KUBEREFIT_RENDEZVOUS"] = f"unix://{socket}"
    a_teacher_takes_patches()
    an_adapter_goes_alone()
    checkpoints_are_pushed_pinned_and_exported(stack.enter_context(kuberefit.Client()))
    assert "teacher" in subprocess.check_output(command("status"), text=True)
print("All of 0.2.0 works.")

"""The PyPI package modelexpress as a method of the benchmark.

Its receiver needs CUDA and a server, so its own capture and plan are driven here as that receiver
drives them: one NIXL read of each trainer rank into receive buffers, the slicing of what it pulled
whole, and a copy into the model. That leaves out its control plane, and it has no digests.
"""

import subprocess
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from kuberefit.cli.bench.baselines import BareReader, Exposed, OverTransport
from kuberefit.cli.bench.ranks import Model, ShardedEngine
from kuberefit.cli.bench.rounds import Sample

RELEASE = "0.7.0"
FOLDER = Path(__file__).resolve().parents[1] / ".tools" / f"modelexpress-{RELEASE}"


def install() -> None:
    """Without its dependencies: it caps protobuf, and its planner needs only what we have."""
    if not (FOLDER / "modelexpress").exists():
        pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps"]
        subprocess.run([*pip, "--target", FOLDER, f"modelexpress=={RELEASE}"], check=True)


class _Default(BareReader):
    """An engine rank that reads and installs by modelexpress's plan, with its defaults."""

    own: ShardedEngine
    # Past this many segments in a copy, it pulls the whole tensor. None is its default.
    max_segments: int | None = None

    def plan(self, contacts: list[Any]) -> list[list[tuple[int, int, int]]]:
        sys.path.append(str(FOLDER))
        from modelexpress.refit.reshard.receiver import _replay_ops

        plan = self._their_plan(contacts)
        live = {name: parameter.data for name, parameter in self.own.model.named_parameters()}
        received = {name: self.expose(torch.zeros_like(data)) for name, data in live.items()}
        targets = [(segment, received[segment.param_name]) for segment in plan.segments]
        self._copies = []
        for pull in plan.full_pulls:
            whole = self.expose(torch.zeros(pull.global_shape, dtype=pull.dtype))
            targets += [(segment, whole) for segment in pull.segments]
            for copy in pull.copies:
                place = copy.dest_shape, copy.dest_stride, copy.dest_offset
                part = _replay_ops(whole, copy.op_chain)
                self._copies.append((received[copy.param_name].as_strided(*place), part))
        self._copies += [(live[name], received[name]) for name in live]
        spans: list[list[tuple[int, int, int]]] = [[] for _ in contacts]
        for segment, buffer in targets:
            local = buffer.data_ptr() + segment.dst_byte
            spans[int(segment.session)].append((segment.src_addr, local, segment.nbytes))
        return spans

    def install(self) -> None:
        for destination, source in self._copies:
            destination.copy_(source)

    def _their_plan(self, contacts: list[Any]) -> Any:
        from modelexpress.refit import reshard

        workload = self.own.workload
        with torch.device("meta"):
            twin = Model(workload, self.own.rank, self.own.size)
        manifest = [(name, torch.bfloat16, each.shape) for name, each in workload.weights.items()]
        sources = {
            name: reshard.SourceInfo(
                shape,
                dtype,
                dtype.itemsize,
                [
                    reshard.Shard(*boxes[name], str(rank), addresses[name], dtype.itemsize)
                    for rank, (_, boxes, addresses) in enumerate(contacts)
                ],
            )
            for name, dtype, shape in manifest
        }
        capture = reshard.capture_geometry(twin, manifest)
        plan = reshard.plan_transfer(capture, sources, max_segments_per_copy=self.max_segments)
        if plan.fallback or plan.converts:
            raise RuntimeError(f"modelexpress cannot plan {plan.fallback or plan.converts}")
        return plan


class _Exact(_Default):
    """The same with no limit on segments, so that it reads no spare byte."""

    max_segments = 1 << 30


SETTINGS = [
    OverTransport("modelexpress", (Exposed, _Default), transport="nixl"),
    OverTransport("modelexpress, exact reads", (Exposed, _Exact), transport="nixl"),
]


def faster(results: Mapping[str, Sample]) -> Sample:
    """Ratios are against whichever of its settings did better."""
    return min((results[setting.name] for setting in SETTINGS), key=lambda sample: sample.seconds)

"""The S3 deltas of the PyPI package modelexpress, as a method of the benchmark.

Its own classes compute, upload, download, patch and verify. Its server is left out, so a version
is announced at no cost. Its installers need CUDA, so the reload is safetensors' and a copy.
"""

import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
import torch.distributed as dist
from safetensors import safe_open

from benchmarks import peer
from benchmarks.training import Whole
from kuberefit.cli.bench.rounds import Method, Sample, Side, Sides, since, sleep_until

BOTO = peer.FOLDER.with_name("boto3")
# With its default of 512 MiB, a small model would be one bucket, and get one thread.
BUCKET_BYTES = 16 << 20


def install() -> None:
    peer.install()
    if not (BOTO / "boto3").exists():
        pip = [sys.executable, "-m", "pip", "install", "--quiet", "--target", BOTO]
        subprocess.run([*pip, "boto3", "google-crc32c"], check=True)


@dataclass(frozen=True)
class Deltas(Method):
    """Both sides begin with the checkpoint in `seed`. `environment` leads to the bucket."""

    url: str = ""
    seed: str = ""
    environment: dict[str, str] = field(default_factory=dict)
    own_model: bool = True

    def warm_ups(self, sparse: bool) -> int:
        return 3

    @contextmanager
    def open(self) -> Iterator[Sides]:
        with tempfile.TemporaryDirectory(dir="build") as folder:
            yield Sides((_Publishing, self, Path(folder)), (_Receiving, self, Path(folder)))

    def connect(self) -> Any:
        sys.path += [str(peer.FOLDER), str(BOTO)]
        os.environ.update(self.environment)
        from modelexpress_rl.s3 import S3Client

        settings = self.environment["AWS_ENDPOINT_URL"], self.environment["AWS_REGION"]
        return S3Client(endpoint_url=settings[0], region_name=settings[1])

    def index_of(self, version: int) -> str:
        return f"{self.url}/v{version}/model.safetensors.index.json"


class _Publishing(Side):
    """The trainer's one rank, which therefore gathers nothing."""

    def __init__(self, trainer: Whole, method: Deltas, folder: Path) -> None:
        self._trainer, self._method, self._folder = trainer, method, folder
        s3 = method.connect()
        from modelexpress_rl.train.methods.canonical_delta import CanonicalDeltaPublicationMethod
        from modelexpress_rl.utils import make_tensor_reader

        os.environ["GLOO_SOCKET_IFNAME"] = "lo"
        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
        self._theirs = CanonicalDeltaPublicationMethod(
            config=SimpleNamespace(initial_base_version_id="0", uri_prefix=method.url),
            model_name="bench",
            service=lambda: SimpleNamespace(GetWeightVersion=self._describe),
            rpc_timeout_seconds=1,
            process_group=None,
            read_seed_tensor=make_tensor_reader(method.seed)[0],
            s3=s3,
        )
        self._theirs.prepare_base(hf_tensor_iter=self._buckets())

    def refit(self, version: int, start: float) -> Sample:
        from modelexpress_rl.version import WeightVersionRef

        sleep_until(start)
        name = WeightVersionRef(str(version))
        staged = self._theirs.stage(version=name, hf_tensor_iter=self._buckets())
        self._theirs.publish(version=name, staged=staged)
        (self._folder / f"ready-{version}").touch()
        return Sample(trainer_wait=since(start), wire_bytes=staged.wire_bytes)

    def close(self) -> None:
        self._theirs.close()
        dist.destroy_process_group()

    def _buckets(self) -> Iterator[list[tuple[str, torch.Tensor]]]:
        bucket = []
        for name, (_, tensor) in self._trainer.held.items():
            bucket.append((name, tensor.bfloat16()))
            if sum(each.nbytes for _, each in bucket) >= BUCKET_BYTES:
                yield bucket
                bucket = []
        yield bucket

    def _describe(self, request: Any, timeout: float) -> Any:
        """Answer as its server would."""
        from modelexpress_rl import refit_pb2 as pb

        response, number = pb.GetWeightVersionResponse(), int(request.uid)
        version = response.version
        version.model_name, version.base_version_id = "bench", str(number - 1)
        version.payload_format = pb.WEIGHT_PAYLOAD_FORMAT_XOR_DELTA
        version.object_storage.storage_type = pb.OBJECT_STORAGE_TYPE_S3
        version.object_storage.uri = self._method.index_of(number)
        return response


class _Receiving(Side):
    """An engine rank, with its local checkpoint in the page cache."""

    def __init__(self, engine: Whole, method: Deltas, folder: Path) -> None:
        self._engine, self._method, self._folder = engine, method, folder
        s3 = method.connect()
        from modelexpress_rl.inference import receiver

        config = receiver.ObjectStorageGeneratorConfig(
            receiver.ObjectStorageType.S3, "0", method.seed, folder.resolve() / "checkpoints"
        )
        self._theirs = receiver._LocalCheckpoint(model_name="bench", config=config, s3=s3)
        self._theirs.initialize()

    def refit(self, version: int, start: float) -> Sample:
        from modelexpress_rl.inference.receiver import WeightPayloadFormat, _S3Version

        while not (self._folder / f"ready-{version}").exists():
            time.sleep(0.002)
        uploaded, index = since(start), self._method.index_of(version)
        delta = _S3Version(str(version), str(version - 1), WeightPayloadFormat.XOR_DELTA, index)
        prepared = self._theirs.prepare(delta)
        with self._theirs.installation_context(prepared):
            patched = since(start)
            with safe_open(prepared.path / "model.safetensors", "pt") as checkpoint:
                for name, (_, tensor) in self._engine.held.items():
                    tensor.copy_(checkpoint.get_tensor(name))
            seconds = since(start)
        stages = {"publish": uploaded, "patch": patched - uploaded}
        return Sample(seconds, pause=seconds - patched, stages=stages)

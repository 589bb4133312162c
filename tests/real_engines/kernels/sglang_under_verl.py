"""A plugin, since verl starts SGLang's processes itself. It fits them for a CPU and for tests."""

import json
import os
from pathlib import Path


def register():
    if "VERL_PLATFORM" in os.environ:
        from sglang.srt.plugins.hook_registry import HookRegistry, HookType

        import tests.real_engines.sglang_cpu  # noqa: F401

        target = "sglang.srt.managers.scheduler.Scheduler.get_weights_by_name"
        HookRegistry.register(target, write_digests, HookType.REPLACE)


def write_digests(scheduler, request):
    from sglang.srt.managers.io_struct import GetWeightsByNameReqOutput

    from tests.real_engines.engine_rank import parameter_digests

    found = parameter_digests(scheduler.tp_worker.model_runner.model)
    Path(request.name, f"digests-{scheduler.tp_rank}.json").write_text(json.dumps(found))
    scheduler.tp_worker.model_runner.tp_group.barrier()
    return GetWeightsByNameReqOutput([0])

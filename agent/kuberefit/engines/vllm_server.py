"""Switches the plugin on in vLLM's server, before any weights load, and extends its HTTP app.

It lies outside the workers' package, since a server that takes no refits imports it too.
"""

import multiprocessing
import os
import sys
from functools import cache, wraps
from importlib import import_module
from pathlib import PurePath
from typing import Any

from kuberefit.engines import server
from kuberefit.engines.server import Server
from kuberefit.errors import RefitError
from kuberefit.net import ABOUT, NAME

_BY_HAND = (
    """To install by hand, add --weight-transfer-config '{"backend": "kuberefit"}' and """
    "VLLM_SERVER_DEV_MODE=1. To take no refits, leave kuberefit out of VLLM_PLUGINS."
)


@cache
def register(*, serves: bool) -> None:
    """Hook the reading of an engine's arguments, and in an HTTP process the making of its app."""
    from vllm.engine.arg_utils import EngineArgs

    parse, create = EngineArgs.from_cli_args.__func__, EngineArgs.create_engine_config

    def parse_and_keep(kind: Any, flags: Any) -> Any:
        arguments = parse(kind, flags)
        arguments._kuberefit_flags = flags
        return arguments

    @wraps(create)
    def configure_and_create(arguments: Any, *args: Any, **kwargs: Any) -> Any:
        # An engine always says what the config is for. A tool that only reads one needs no job.
        if not (args or kwargs.get("usage_context")):
            return create(arguments, *args, **kwargs)
        with server.ending_a_command(_is_vllms_command()):
            _configure(arguments)
        config = create(arguments, *args, **kwargs)
        if Server.inherited():
            from kuberefit.engines import vllm_caches

            with server.ending_a_command(_is_vllms_command()):
                vllm_caches.check(config)
        return config

    EngineArgs.from_cli_args = classmethod(parse_and_keep)
    EngineArgs.create_engine_config = configure_and_create
    serve: Any = import_module("vllm.entrypoints.serve") if serves else None
    if add_routes := getattr(serve, "register_vllm_serve_api_routers", None):

        @wraps(add_routes)
        def add_routes_and_extend(app: Any, *args: Any, **kwargs: Any) -> None:
            add_routes(app, *args, **kwargs)
            _extend(app)

        serve.register_vllm_serve_api_routers = add_routes_and_extend


def _is_vllms_command() -> bool:
    """Tell `vllm serve` from a program with an engine of its own, which has its own plans."""
    program = PurePath(sys.argv[0])
    if program.parts[-2:] in (("openai", "api_server.py"), ("api_server", "entry.py")):
        return True
    return sys.argv[1:2] == ["serve"] and "vllm" in (program.name, *program.parts[-4:-3])


def _configure(arguments: Any) -> None:
    from vllm.config import WeightTransferConfig

    backend = getattr(arguments.weight_transfer_config, "backend", None)
    flagged, command = backend == NAME, _is_vllms_command()
    if not (flagged or (backend is None and command and server.finds_a_job())):
        Server.forget()
        return
    # With several HTTP processes, each reads the arguments again.
    if not (command and multiprocessing.parent_process() and Server.inherited()):
        Server.forget()
        if command or server.configured_url():
            _prepare(arguments, flagged)
        else:
            server.reach_the_job()
    if not flagged:
        arguments.weight_transfer_config = WeightTransferConfig(backend=NAME)


def _prepare(arguments: Any, flagged: bool) -> None:
    from vllm import __version__, envs

    from kuberefit.engines.releases import check_vllm

    check_vllm(__version__)
    flags = getattr(arguments, "_kuberefit_flags", None)
    # With both, a caller can install through the dev routes. The server then leaves installs to
    # that caller, unless the job's spec names its engine.
    follows = not (flagged and envs.VLLM_SERVER_DEV_MODE)
    no_python = getattr(envs, "VLLM_USE_RUST_FRONTEND", False) or getattr(flags, "grpc", False)
    headless = getattr(flags, "headless", False)
    if follows and no_python:
        raise RefitError(f"vLLM's Rust and gRPC servers cannot follow a job. {_BY_HAND}")
    if follows and not headless and _has_only_some_engines(arguments):
        raise RefitError(
            f"A vLLM with an external or hybrid load balancer cannot follow a job. {_BY_HAND}"
        )
    port = getattr(flags, "port", None)
    if port is None or getattr(flags, "uds", None):
        port = os.getpid()
    Server.prepare(port, follows=follows, listens=not (no_python or headless))


def _has_only_some_engines(arguments: Any) -> bool:
    chosen = arguments.data_parallel_external_lb or arguments.data_parallel_hybrid_lb
    ranks = arguments.data_parallel_rank, arguments.data_parallel_start_rank
    return arguments.data_parallel_size > 1 and bool(chosen or ranks != (None, None))


def _extend(app: Any) -> None:
    if (own := Server.inherited()) is None:
        return
    from vllm import envs

    from kuberefit.engines.control import listen_while_serving
    from kuberefit.engines.middleware import PrivateDevRoutes
    from kuberefit.engines.vllm_driver import VllmDriver
    from kuberefit.net.protocol import follows_the_job

    async def about() -> dict[str, Any]:
        """Tell a trainer the few settings that it needs, for which vLLM has only a dev route."""
        config = app.state.engine_client.vllm_config
        model = config.model_config
        return {
            "follows": follows_the_job(own.control),
            "model_config": {
                "dtype": str(model.dtype),
                "logprobs_mode": model.logprobs_mode,
                "return_sampling_mask": getattr(model, "return_sampling_mask", False),
            },
            "load_config": {"load_format": config.load_config.load_format},
        }

    async def server_info() -> dict[str, Any]:
        """Give those same few where TRL's rollout worker looks for them."""
        return {"vllm_config": await about()}

    app.add_api_route(ABOUT, about, include_in_schema=False)
    if envs.VLLM_SERVER_DEV_MODE:
        app.add_middleware(PrivateDevRoutes)
    else:
        app.add_api_route("/server_info", server_info, include_in_schema=False)
    if own.control:
        listen_while_serving(app, lambda: VllmDriver(app.state.engine_client), own)

"""Labels an adapter's completions in SGLang's tokenizer process. See `kuberefit.engines.labels`."""

from collections.abc import AsyncGenerator, Callable, Mapping
from contextlib import aclosing
from typing import Any

from kuberefit.engines import labels

Answers = AsyncGenerator[dict[str, Any], None]


async def labelled(
    answers: Answers, adapter: str | None, versions: Callable[[], Mapping[str, int]]
) -> Answers:
    """Pass on a request's answers, with the version of its own adapter and of no other."""
    async with aclosing(answers):
        async for answer in answers:
            _relabel(answer.get("meta_info", {}), adapter, versions())
            yield answer


def _relabel(info: dict[str, Any], adapter: str | None, versions: Mapping[str, int]) -> None:
    for field in ("weight_versions", "prefill_weight_versions"):
        if spans := info.get(field):
            info[field] = _narrowed(spans, adapter)
    if info.get("weight_versions"):
        info["weight_version"] = info["weight_versions"][-1]["version"]
    elif adapter and adapter in versions and "weight_version" in info:
        # Only the last part of an answer has spans, and in older releases none has.
        own = labels.with_adapters(info["weight_version"], {adapter: versions[adapter]})
        info["weight_version"] = labels.for_request(own, adapter)


def _narrowed(spans: list[dict[str, Any]], adapter: str | None) -> list[dict[str, Any]]:
    """Join the spans that only another adapter's install has cut apart."""
    joined: list[dict[str, Any]] = []
    for span in spans:
        version = labels.for_request(span["version"], adapter)
        if joined and (joined[-1]["version"], joined[-1]["end"]) == (version, span["start"]):
            joined[-1]["end"] = span["end"]
        else:
            joined.append(span | {"version": version})
    return joined

"""Finds the RefitJob in a YAML file, checks it against the CRD, and fills in its defaults."""

import re
from collections.abc import Callable, Iterator, Mapping
from decimal import Decimal
from difflib import get_close_matches
from functools import cache
from importlib import resources
from typing import Any

import yaml
from jsonschema import Draft7Validator, ValidationError, validators

from kuberefit.errors import RefitError
from kuberefit.rendezvous import yaml_file
from kuberefit.rendezvous.steering import Steering

Json = dict[str, Any]

_LABEL_KEY = r"([a-z0-9.-]+/)?[A-Za-z0-9][A-Za-z0-9_.-]*"
_DOMAIN = r"([a-z0-9]+(-+[a-z0-9]+)*[.])*[a-z0-9]+(-+[a-z0-9]+)*"
_RESOURCE = rf"(?=[^/]{{1,244}}/){_DOMAIN}/[A-Za-z0-9]([A-Za-z0-9_.-]{{0,61}}[A-Za-z0-9])?"


def _is_extended_resource(name: str) -> bool:
    reserved = name.startswith("requests.") or "kubernetes.io/" in name
    return not reserved and bool(re.fullmatch(_RESOURCE, name))


def _is_a_share(value: int | str) -> bool:
    if isinstance(value, int):
        return 1 <= value <= 1_000_000
    return bool(re.fullmatch("[1-9][0-9]{0,5}|([1-9][0-9]?|100)%", value))


def _bytes(quantity: int | str) -> Decimal:
    match = re.fullmatch(
        r"([0-9]{0,40}\.?[0-9]{1,40})(e[0-9]{1,4}|[KMGTPE]i|[kMGTPE]|)", str(quantity)
    )
    if match is None:
        return Decimal(0)
    number, unit = match.groups()
    if not unit or unit[0] == "e":
        return Decimal(number + unit)
    return Decimal(number) * Decimal(1024 if unit[1:] else 1000) ** " KMGTPE".index(unit[0].upper())


# The CRD's rules are in CEL, which only an API server runs. These are their equals, by message.
RULES: dict[str, Callable[[Any], object]] = {
    "the name may have at most 57 characters and no dot, because it names a Service": (
        lambda job: re.fullmatch("[^.]{0,57}", str(job.get("metadata", {}).get("name", "")))
    ),
    "an empty selector would match every pod; leave it out instead": (
        lambda selector: selector.get("matchLabels") or selector.get("matchExpressions")
    ),
    "every key must be a label name": (
        lambda labels: all(re.fullmatch(_LABEL_KEY, key) for key in labels)
    ),
    "In and NotIn need values; Exists and DoesNotExist take none": (
        lambda each: (each["operator"] in ("In", "NotIn")) == bool(each.get("values"))
    ),
    "every key must be an extended resource name, such as rdma/hca_shared_devices_a": (
        lambda devices: all(map(_is_extended_resource, devices))
    ),
    "a store needs a claimName or a url": lambda store: store.keys() & {"claimName", "url"},
    "must be a count from 1 to 1000000, or a percentage from 1% to 100%": _is_a_share,
    "must be a size such as 64Gi or 64G, with no B, and at least 1Mi": (
        lambda quantity: _bytes(quantity) >= 1 << 20
    ),
}


@cache
def crd() -> Json:
    text = resources.files(__package__).joinpath("refitjobs.yaml").read_bytes()
    definition: Json = yaml.safe_load(text)["spec"]
    return definition


def admit(job: Json) -> Json:
    """Return the job's spec, or raise a RefitError that names the first field at fault."""
    versions = {f"{crd()['group']}/{each['name']}": each for each in crd()["versions"]}
    if str(job.get("apiVersion")) not in versions:
        raise RefitError(f"apiVersion must be {' or '.join(versions)}")
    schema = versions[job["apiVersion"]]["schema"]["openAPIV3Schema"]
    # A file that kubectl has written has a status too.
    job = _completed({key: value for key, value in job.items() if key != "status"}, schema)
    # As on an API server, the rules see only a job whose types are right.
    for validator in (_Fields, _Rules):
        for error in validator(schema).iter_errors(job):
            field = ".".join(map(str, error.absolute_path))
            raise RefitError(f"{field or 'the RefitJob'}: {error.message:.300}")
    spec: Json = job["spec"]
    return spec


def _completed(value: Any, schema: Json) -> Any:
    """Fill in the defaults, as JSON would have them. A field that is null counts as left out."""
    if isinstance(value, float) and value.is_integer():
        return int(value)
    if isinstance(value, list) and "items" in schema:
        return [_completed(item, schema["items"]) for item in value]
    if not isinstance(value, dict) or not {"properties", "additionalProperties"} & schema.keys():
        return value
    fields, others = schema.get("properties", {}), schema.get("additionalProperties", {})
    defaults = {name: field["default"] for name, field in fields.items() if "default" in field}
    given = {str(k): v for k, v in value.items() if v is not None or not (others or k in fields)}
    return {k: _completed(v, fields.get(k, others)) for k, v in (defaults | given).items()}


def _properties(
    validator: Any, fields: Json, value: Any, schema: Json
) -> Iterator[ValidationError]:
    for name in value.keys() - fields.keys() if isinstance(value, Mapping) else ():
        guess = "".join(f"; did you mean {near}?" for near in get_close_matches(name, fields, 1))
        yield ValidationError(f"unknown field {name!r}{guess}")
    yield from Draft7Validator.VALIDATORS["properties"](validator, fields, value, schema)


def _pattern(validator: Any, pattern: str, value: Any, schema: Json) -> Iterator[ValidationError]:
    """Match as the API server does. In Python alone, `$` lets a last newline pass."""
    if isinstance(value, str) and not re.search(re.sub(r"\$$", r"\\Z", pattern), value):
        yield ValidationError(f"{value!r} does not match {pattern}")


def _format(validator: Any, kind: str, value: Any, schema: Json) -> Iterator[ValidationError]:
    if kind in ("int32", "int64") and type(value) is int and value >= 1 << (int(kind[3:]) - 1):
        yield ValidationError(f"it is too large for an {kind}")


def _int_or_string(validator: Any, _: bool, value: Any, schema: Json) -> Iterator[ValidationError]:
    if type(value) not in (int, str):
        yield ValidationError(f"{value!r} is neither an integer nor a string")


def _rules(
    validator: Any, rules: list[Json], value: Any, schema: Json
) -> Iterator[ValidationError]:
    yield from (ValidationError(r["message"]) for r in rules if not RULES[r["message"]](value))


_extend: Any = validators.extend
_Fields = _extend(
    Draft7Validator,
    {
        "properties": _properties,
        "pattern": _pattern,
        "format": _format,
        "x-kubernetes-int-or-string": _int_or_string,
    },
)
_Rules = _extend(Draft7Validator, {"x-kubernetes-validations": _rules})


def parse(content: bytes) -> Steering:
    documents = [each for each in yaml_file.load(content) if isinstance(each, dict)]
    # `kubectl get` writes a list.
    listed = [
        item for each in documents if isinstance(each.get("items"), list) for item in each["items"]
    ]
    jobs = [
        each
        for each in documents + listed
        if isinstance(each, dict) and each.get("kind") == "RefitJob"
    ]
    if len(jobs) != 1:
        raise RefitError(f"it must have one document with kind: RefitJob, and has {len(jobs)}")
    spec = admit(jobs[0])
    spec.pop("store", None)  # Nobody runs one for a file.
    return Steering.parse(spec, str((jobs[0].get("metadata") or {}).get("name") or ""))

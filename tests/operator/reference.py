"""Writes docs/refitjob.md from the CRD: `python -m tests.operator.reference`."""

import json

from tests.operator.builders import SCHEMA
from tests.support.programs import ROOT

PAGE = ROOT / "docs/refitjob.md"
EXAMPLE = """\
apiVersion: kuberefit.dev/v1alpha1
kind: RefitJob
metadata: {name: grpo}
spec:
  trainer: {selector: {matchLabels: {app: trainer}}}
  inference: {selector: {matchLabels: {app: vllm}}, inFlight: Continue}
  store: {claimName: grpo-weights}
"""
# Kubernetes users know what is inside these.
OPAQUE = ("selector", "resources", "conditions")


def rows(schema, prefix=""):
    for name, field in schema["properties"].items():
        text = field["description"]
        if "enum" in field:
            text += " One of " + ", ".join(f"`{each}`" for each in field["enum"]) + "."
        if "minimum" in field:
            most = f", at most {field['maximum']}" if "maximum" in field else ""
            text += f" At least {field['minimum']}{most}."
        default = field.get("default", {})
        shown = "" if default == {} else "`" + json.dumps(default).strip('"') + "`"
        yield f"| `{prefix}{name}` | {field.get('type', 'integer or string')} | {shown} | {text} |"
        if "properties" in field and name not in OPAQUE:
            yield from rows(field, f"{prefix}{name}.")


def page():
    lines = [
        "# RefitJob reference",
        "",
        "<!-- Made from crds/refitjobs.yaml by: python -m tests.operator.reference -->",
        "",
        f"```yaml\n{EXAMPLE}```",
        "",
        SCHEMA["description"],
        "Its API version is `kuberefit.dev/v1alpha1`.",
        "Its name has at most 57 characters and no dot.",
        "[Kubernetes](kubernetes.md) shows it in use, and [Troubleshooting](troubleshooting.md) "
        "explains each condition's reasons.",
    ]
    for part in ("spec", "status"):
        schema = SCHEMA["properties"][part]
        lines += ["", f"## {part}", "", schema["description"], ""]
        lines += ["| Field | Type | Default | Meaning |", "|---|---|---|---|", *rows(schema)]
    return "\n".join(lines) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page())

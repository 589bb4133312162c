"""Renders the chart with no cluster."""

import functools
import json
import subprocess

import yaml

from kuberefit_operator.settings import Settings
from tests.operator.platform import CHART
from tests.support.control_plane import CommandFailed
from tests.support.programs import program


def render(**values):
    return _render(json.dumps(values))


def template(*options, name="kuberefit", chart=CHART, values="{}"):
    command = [program("helm"), "template", name, chart, "-n", "ops", "--values=-", *options]
    done = subprocess.run(
        [*command, "--kubeconfig=/dev/null"], input=values, capture_output=True, text=True
    )
    if done.returncode:
        raise CommandFailed(done.stderr)
    return done.stdout


@functools.cache
def _render(values):
    return [each for each in yaml.load_all(template(values=values), yaml.CSafeLoader) if each]


def of_kind(kind, **values):
    return [each for each in render(**values) if each["kind"] == kind]


def settings(**values):
    (config,) = of_kind("ConfigMap", **values)
    return Settings(**json.loads(config["data"]["settings.json"]))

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


@functools.cache
def _render(values):
    command = [program("helm"), "template", "kuberefit", CHART, "-n", "ops", "--values=-"]
    done = subprocess.run(
        [*command, "--kubeconfig=/dev/null"], input=values, capture_output=True, text=True
    )
    if done.returncode:
        raise CommandFailed(done.stderr)
    return [each for each in yaml.load_all(done.stdout, yaml.CSafeLoader) if each]


def of_kind(kind, **values):
    return [each for each in render(**values) if each["kind"] == kind]


def settings(**values):
    (config,) = of_kind("ConfigMap", **values)
    return Settings(**json.loads(config["data"]["settings.json"]))

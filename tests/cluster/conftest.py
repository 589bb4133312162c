import os
from contextlib import suppress
from pathlib import Path

import pytest

from tests.cluster import images
from tests.cluster.node import nodes
from tests.support.control_plane import Clients, CommandFailed


@pytest.fixture(scope="session")
def cluster(tmp_path_factory, request):
    # Never $KUBECONFIG: these tests install and remove things, so the cluster must be named.
    if given := os.environ.get("KUBEREFIT_TEST_CLUSTER"):
        images.check_out_the_old_release()
        yield Clients(Path(given).resolve(), tmp_path_factory.mktemp("cluster"))
    else:
        with request.config.pluginmanager.getplugin("capturemanager").global_and_fixture_disabled():
            archives = images.build()
            images.progress("Starting the nodes")
        with nodes(archives) as clients:
            yield clients


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    if report.failed and (cluster := item.funcargs.get("cluster")):
        logs = ["logs", "--all-containers", "--prefix", "--tail=30", "--ignore-errors"]
        for command in (
            ["get", "pods", "--all-namespaces"],
            ["events", "--all-namespaces", "--types=Warning"],
            ["get", "refitjobs", "--all-namespaces", "--output=wide"],
            [*logs, "-n", "kuberefit-test", "--selector=kuberefit.dev/job"],
            [*logs, "-n", "kuberefit-test-system", "--selector=app.kubernetes.io/name"],
        ):
            with suppress(CommandFailed):
                report.sections.append((" ".join(command), cluster.kubectl(*command)))
    return report

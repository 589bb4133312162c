"""The chart's alert rules and dashboard, against a scrape of a live refit."""

import json
import re
import subprocess
from contextlib import contextmanager
from functools import partial
from urllib.parse import urlencode

import yaml

from kuberefit_operator import names
from kuberefit_operator.conditions import Reason
from tests.operator import charts
from tests.operator.live import scrape
from tests.operator.platform import http
from tests.operator.ranks import Trainer
from tests.support.control_plane import eventually, free_ports
from tests.support.programs import ROOT, program

ON = {"podMonitor": True, "alerts": True, "dashboard": True, "labels": {"release": "mine"}}
# The PodMonitors add these.
TARGET_LABELS = {"namespace", "refitjob", "pod"}


def rules():
    (resource,) = charts.of_kind("PrometheusRule", monitoring=ON)
    return resource["spec"]["groups"][0]["rules"]


def dashboard():
    maps = charts.of_kind("ConfigMap", monitoring=ON)
    (found,) = [each for each in maps if "grafana_dashboard" in each["metadata"]["labels"]]
    return json.loads(found["data"]["kuberefit.json"])


def panel_queries():
    return [target["expr"] for panel in dashboard()["panels"] for target in panel["targets"]]


def test_every_metric_and_label_that_the_rules_and_the_dashboard_name_is_scraped(live, platform):
    engine = live.engine(live.a)
    live.refit(engine)
    engine.on_install = lambda: 1 / 0
    live.commit()
    live.job.await_reason("Ready", "InstallFailed")
    with Trainer(live.b, "teacher").publisher as teacher:
        teacher.publish(1)
        eventually(lambda: any("weight_set" in each.labels for each in scrape(platform.operator())))
    pods = [platform.operator(), platform.kubelet.pod("fields", "refit-"), live.a, live.b]
    labels = {}
    for sample in (sample for pod in pods for sample in scrape(pod)):
        labels.setdefault(sample.name, set(TARGET_LABELS)).update(sample.labels)

    variables = [each["query"] for each in dashboard()["templating"]["list"][1:]]
    for query in [*(rule["expr"] for rule in rules()), *panel_queries(), *variables]:
        metrics = set(re.findall(r"kuberefit_\w+", query))
        assert metrics and metrics <= labels.keys(), query
        used = re.findall(r'(\w+)(?:=|!~)"', query)
        used += [name for group in re.findall(r"by \((.*?)\)", query) for name in group.split(", ")]
        assert all(set(used) <= labels[metric] for metric in metrics), query


@contextmanager
def prometheus(folder, pods):
    """It has the rules, and scrapes the pods as the PodMonitors would have it. Gives its API."""
    groups = [{"name": "all", "rules": rules()}]
    (folder / "rules.yaml").write_text(yaml.safe_dump({"groups": groups}))
    labels = {"namespace": "fields", "refitjob": "grpo"}
    targets = [{"targets": [f"{pod.ip}:{names.HTTP_PORT}"], "labels": labels} for pod in pods]
    scraping = {"job_name": "all", "honor_labels": True, "static_configs": targets}
    config = {"global": {"scrape_interval": "200ms"}, "scrape_configs": [scraping]}
    (folder / "prometheus.yml").write_text(yaml.safe_dump(config | {"rule_files": ["rules.yaml"]}))
    address = f"127.0.0.1:{free_ports(1)[0]}"
    command = [program("prometheus"), f"--web.listen-address={address}"]
    with subprocess.Popen(command, cwd=folder) as server:
        try:
            eventually(lambda: server.poll() is not None or http(f"http://{address}/-/ready"))
            assert server.poll() is None, "Prometheus refused the rules."
            yield lambda route: json.loads(http(f"http://{address}/api/v1/{route}"))["data"]
        finally:
            server.kill()


def test_prometheus_takes_the_rules_and_every_panel_shows_a_live_job(live, platform, tmp_path):
    def answer(query):
        for name, value in ("namespace", "fields"), ("refitjob", "grpo"), ("__rate_interval", "1m"):
            query = query.replace(f"${name}", value)
        return api(f"query?{urlencode({'query': query})}")["result"]

    pods = [platform.operator(), platform.kubelet.pod("fields", "refit-"), live.a, live.b]
    with prometheus(tmp_path, pods) as api:
        engine = live.engine(live.a, group="slow")
        live.refit(engine)
        engine.on_install = lambda: 1 / 0
        live.commit()
        for query in panel_queries():
            eventually(partial(answer, query), query)
        (slowest,) = answer(next(each for each in panel_queries() if "slow_replica" in each))
        assert slowest["metric"]["replica"].endswith("slow") and slowest["metric"]["stage"]
        assert len(api("rules")["groups"][0]["rules"]) == len(rules())


def test_the_charts_dashboard_is_the_file_that_anybody_can_import():
    assert dashboard() == json.loads((ROOT / "charts/kuberefit/files/dashboard.json").read_text())


def test_the_failing_alert_excuses_only_reasons_that_are_no_faults():
    excused = re.search(r'reason!~"(.*?)"', rules()[0]["expr"])[1].split("|")
    assert not any(Reason[name].value.fault for name in excused)


def test_the_pod_monitors_name_the_port_that_the_pods_have():
    (operator,) = charts.of_kind("Deployment")
    ports = operator["spec"]["template"]["spec"]["containers"][0]["ports"]
    assert {"name": names.HTTP_PORT_NAME, "containerPort": names.HTTP_PORT} in ports
    monitors = charts.of_kind("PodMonitor", monitoring=ON)
    assert [m["spec"]["podMetricsEndpoints"][0]["port"] for m in monitors] == [
        names.HTTP_PORT_NAME
    ] * 2
    assert all(each["metadata"]["labels"]["release"] == "mine" for each in monitors)

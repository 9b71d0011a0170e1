"""`deploy/`, against Kubernetes' schemas and against the server's own flags and metrics."""

import json
import re
from types import SimpleNamespace

import kubernetes_validate
import pytest
import yaml

from jetllama.cli import serve
from jetllama.cli.arguments import parse_arguments
from jetllama.runtime.client import Stats
from jetllama.server.limits import EXIT_SECONDS
from jetllama.server.metrics import Metrics
from jetllama.server.tenants import ANONYMOUS
from jetllama.util.options import fill
from tests.processes import ROOT

DOCKERFILE = (ROOT / "deploy/Dockerfile").read_text()
CUSTOM_KINDS = ("LeaderWorkerSet", "PodMonitoring")  # Kubernetes itself has no schema for these.


def read(name):
    found = yaml.safe_load_all((ROOT / "deploy" / name).read_text())
    return {each["kind"]: each for each in found}


@pytest.fixture(params=["gke-one-host.yaml", "gke-slice.yaml"])
def objects(request):
    return read(request.param)


def pods(objects):
    """The one that serves is first."""
    if "Deployment" in objects:
        return [objects["Deployment"]["spec"]["template"]]
    group = objects["LeaderWorkerSet"]["spec"]["leaderWorkerTemplate"]
    return [group["leaderTemplate"], group["workerTemplate"]]


def validate(manifest):
    kubernetes_validate.validate(manifest, kubernetes_validate.utils.latest_version(), strict=True)


def test_the_manifests_fit_the_schemas(objects):
    for kind, manifest in objects.items():
        if kind not in CUSTOM_KINDS:
            validate(manifest)
    for pod in pods(objects):
        validate({"apiVersion": "v1", "kind": "Pod", **pod})
    with pytest.raises(kubernetes_validate.ValidationError):
        validate({"apiVersion": "v1", "kind": "Pod", "spec": {**pod["spec"], "volume": []}})


def test_each_pod_starts_the_same_server_and_has_time_to_drain(objects):
    _, _, *entry_flags = json.loads(re.search(r"^ENTRYPOINT (.*)", DOCKERFILE, re.MULTILINE)[1])
    serving, *_ = containers = [pod["spec"]["containers"][0] for pod in pods(objects)]
    given = parse_arguments(serve.GROUPS, [*entry_flags, *serving["args"]], takes_model=True)
    _, server, _ = (fill(group, given.options) for group in serve.GROUPS)
    ports = {port["name"]: port["containerPort"] for port in serving["ports"]}
    assert (server.host, ports) == ("0.0.0.0", {"http": server.http_port, "grpc": server.port})
    for pod, container in zip(pods(objects), containers):
        pause = int(container["lifecycle"]["preStop"]["exec"]["command"][1])
        needed = pause + server.drain_seconds + EXIT_SECONDS
        assert container["args"] == serving["args"]
        assert pod["spec"]["terminationGracePeriodSeconds"] > needed


def test_traffic_and_scaling_follow_the_serving_pods_and_our_gauges(objects):
    labels = pods(objects)[0]["metadata"]["labels"]
    assert objects["Service"]["spec"]["selector"] == labels
    assert objects["PodMonitoring"]["spec"]["selector"]["matchLabels"] == labels
    scaling = objects["HorizontalPodAutoscaler"]["spec"]
    target = scaling["scaleTargetRef"]
    assert objects[target["kind"]]["metadata"]["name"] == target["name"]
    families = Metrics(SimpleNamespace(stats=Stats)).seen_by(ANONYMOUS).collect()
    ours = {f"prometheus.googleapis.com|{each.name}|{each.type}" for each in families}
    assert {metric["pods"]["metric"]["name"] for metric in scaling["metrics"]} <= ours


def test_every_host_of_a_slice_has_the_account_that_the_manual_lets_read_the_bucket():
    objects = read("gke-slice.yaml")
    account = objects["ServiceAccount"]["metadata"]["name"]
    assert [pod["spec"]["serviceAccountName"] for pod in pods(objects)] == [account, account]
    manual = (ROOT / "docs/deployment.md").read_text()
    assert re.findall(r"/subject/ns/default/sa/([\w-]+)", manual) == [account]


def test_an_update_needs_no_spare_chips(objects):
    if "Deployment" in objects:
        update = objects["Deployment"]["spec"]["strategy"]["rollingUpdate"]
    else:
        update = objects["LeaderWorkerSet"]["spec"]["rolloutStrategy"]["rollingUpdateConfiguration"]
    assert update == {"maxSurge": 0, "maxUnavailable": 1}


def test_an_update_is_not_called_stuck_while_one_pod_drains_and_the_next_starts():
    deployment = read("gke-one-host.yaml")["Deployment"]["spec"]
    pod = deployment["template"]["spec"]
    probe = pod["containers"][0]["startupProbe"]
    longest_start = probe["periodSeconds"] * probe["failureThreshold"]
    needed = pod["terminationGracePeriodSeconds"] + longest_start
    assert deployment["progressDeadlineSeconds"] > needed

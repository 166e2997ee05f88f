"""The Helm chart and the examples, under real Helm and a real kube-apiserver."""

import json
import re
import shlex
import shutil
import subprocess
import tomllib

import pytest
import yaml

from tests.kubernetes import CHART, ControlPlane
from tools.devkit import product
from tools.devkit.services import Router

pytestmark = [
    pytest.mark.sim,
    pytest.mark.root,
    pytest.mark.skipif(
        not all(map(shutil.which, ("helm", "kube-apiserver"))),
        reason="this needs Kubernetes and Helm",
    ),
]
EXAMPLES = sorted((product.ROOT / "deploy/examples").glob("*.yaml"))
VALUES = {
    "defaults": [],
    "volume": [
        "snapshots.enabled=true",
        "snapshots.volume.persistentVolumeClaim.claimName=a",
        "daemon.turn=10",
    ],
    "everything": [
        *("snapshots.enabled=true", "snapshots.url=s3://models/a b", "snapshots.cacheLimit=500G"),
        *("daemon.hostBudget=200G", "daemon.keeper=false", "daemon.envFrom[0].secretRef.name=s3"),
        *("daemon.env[0].name=AWS_REGION", "daemon.env[0].value=eu: west", "image.tag=v2"),
        *("devicePlugin.gpuKind=nvidia.com/gpu", "runtimeClassName=nvidia"),
        *(
            "metrics.serviceMonitor.enabled=true",
            "metrics.serviceMonitor.labels.release=prometheus",
        ),
        "metrics.dashboard.enabled=true",
    ],
    "not text": [
        *(r"podAnnotations.prometheus\.io/scrape=true", r"podAnnotations.prometheus\.io/port=9464"),
        *(r"nodeSelector.nvidia\.com/gpu\.present=true", "serviceAccountName=buckets"),
        *("daemon.env[0].name=AWS_ALLOW_HTTP", "daemon.env[0].value=true"),
        *("daemon.env[1].name=NODE", "daemon.env[1].valueFrom.fieldRef.fieldPath=spec.nodeName"),
        *("image.repository=registry:5000/gpuckpt", f"image.tag=@sha256:{'0' * 64}"),
    ],
}
# The Prometheus Operator's own definition is not at hand, so this one takes any field.
SERVICE_MONITORS = """
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata: {name: servicemonitors.monitoring.coreos.com}
spec:
  group: monitoring.coreos.com
  scope: Namespaced
  names: {kind: ServiceMonitor, plural: servicemonitors}
  versions:
    - name: v1
      served: true
      storage: true
      schema: {openAPIV3Schema: {type: object, x-kubernetes-preserve-unknown-fields: true}}
"""


def helm(action, *settings):
    words = ["helm", *action.split(), CHART, *(f"--set={it}" for it in settings)]
    return subprocess.run(words, capture_output=True, text=True)


def rendered(name):
    return [*yaml.safe_load_all(helm("template", *VALUES[name]).stdout)]


def templates(objects):
    return [it["spec"]["template"] for it in objects if "template" in it.get("spec", {})]


def test_a_real_api_server_takes_the_chart_and_under_baseline_the_examples(tmp_path):
    def create_pod(namespace, template):
        pod = {
            "apiVersion": "v1",
            "kind": "Pod",
            "metadata": {"generateName": "a"},
            "spec": template["spec"],
        }
        return cluster.run(
            "kubectl", "create", f"-n{namespace}", "--filename=-", given=json.dumps(pod)
        )

    with ControlPlane(tmp_path) as cluster:
        cluster.do("kubectl", "create", "--filename=-", given=yaml.safe_load(SERVICE_MONITORS))
        for level in ("privileged", "baseline", "restricted"):
            cluster.make_namespace(level, level)
        # These come before the chart's quota, which no controller counts here.
        (daemons,) = templates(rendered("defaults"))
        assert create_pod("privileged", daemons).returncode == 0
        assert "violates PodSecurity" in create_pod("baseline", daemons).stderr
        for settings in VALUES.values():
            cluster.do(
                "helm",
                "upgrade",
                "--install",
                "-nprivileged",
                "gpuckpt",
                CHART,
                *(f"--set={it}" for it in settings),
            )
        for level in ("baseline", "restricted"):
            for example in EXAMPLES:
                cluster.do(
                    "kubectl", "apply", f"-n{level}", "--validate=strict", f"--filename={example}"
                )
                (template,) = templates(yaml.safe_load_all(example.read_text()))
                assert create_pod(level, template).stderr == ""


@pytest.mark.parametrize("name", VALUES)
def test_the_chart_passes_lint(name):
    done = helm("lint --strict", *VALUES[name])
    assert done.returncode == 0, done


@pytest.mark.parametrize(
    "setting",
    [
        "devicePlugin.shares=0",
        "snapshots.url=/folder",
        "snapshot.enabled=true",
        "snapshots.url=s3://a/b",
        "image.tag=20261229",
        "daemon.turn=1m30s",
        "daemon.turn=1.2.3sec",
        "daemon.hostBudget=50%",
        "image.repository=registry/gpuckpt:0.1.0",
        "devicePlugin.gpuKind=nvidia.com/gpu=all",
    ],
)
def test_a_wrong_value_is_refused_by_its_name(setting):
    done = helm("template", setting)
    assert done.returncode and setting.partition(".")[0] in done.stderr


def test_numbers_and_booleans_become_text_and_a_digest_needs_no_tag():
    (template,) = templates(rendered("not text"))
    pod, daemon = template["spec"], template["spec"]["containers"][0]
    assert sorted(template["metadata"]["annotations"].values()) == ["9464", "true"]
    assert pod["nodeSelector"]["nvidia.com/gpu.present"] == "true"
    assert [it.get("value") for it in daemon["env"][-2:]] == ["true", None]
    assert daemon["image"] == f"registry:5000/gpuckpt@sha256:{'0' * 64}"
    assert pod["serviceAccountName"] == "buckets"


def test_the_command_takes_every_line_of_the_chart_and_the_examples():
    objects = [it for name in VALUES for it in rendered(name)]
    objects += [it for file in EXAMPLES for it in yaml.safe_load_all(file.read_text())]
    containers = [it for template in templates(objects) for it in template["spec"]["containers"]]
    probes = [it.get("livenessProbe", {}).get("exec") for it in containers]
    for words in (it["command"] for it in (*containers, *filter(None, probes))):
        # clap checks each flag and value that comes before --help.
        done = product.run(*[word for word in words[1:] if word != "--"], "--help")
        assert done.returncode == 0, shlex.join(words)
    assert product.run("device-plugin", "--shares=0", "--help").returncode == 2


def test_the_router_takes_the_examples_file(tmp_path):
    config, *_ = yaml.safe_load_all(EXAMPLES[0].read_text())
    text = (
        config["data"]["models.toml"].replace("0.0.0.0:8000", "127.0.0.1:0").replace("vllm", "true")
    )
    with Router(tmp_path / "models.toml", tomllib.loads(text)) as router:
        assert router.post({"model": "none"})[0] == 404


def test_the_dashboard_asks_for_metrics_that_exist_in_words_that_prometheus_takes(tmp_path):
    (shipped,) = (it for it in rendered("everything") if it["kind"] == "ConfigMap")
    panels = json.loads(shipped["data"]["gpuckpt.json"])["panels"]
    queries = [target["expr"] for panel in panels for target in panel["targets"]]
    manual = (product.ROOT / "docs/guides/monitoring.md").read_text()
    for name in re.findall(r"gpuckpt_\w+", " ".join(queries)):
        assert f"`{name.removesuffix('_bucket')}`" in manual
    rules = [
        {"record": f"panel{n}", "expr": it.replace("$node", ".*")} for n, it in enumerate(queries)
    ]
    (file := tmp_path / "rules.json").write_text(
        json.dumps({"groups": [{"name": "a", "rules": rules}]})
    )
    subprocess.run(["promtool", "check", "rules", file], check=True)

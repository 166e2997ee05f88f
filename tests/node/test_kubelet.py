"""The chart and the examples' pods under a real kubelet and containerd, on the simulated driver."""

import json
import time

import pytest
import yaml

from tests.containers import PORT, PYTHON, server
from tests.kubernetes import CHART, ControlPlane
from tests.node.guest import Node
from tests.servers import undisturbed_losses
from tools.devkit import product, stand_in
from tools.devkit.cuda import GiB, MiB

pytestmark = [pytest.mark.node, pytest.mark.sim, pytest.mark.root, pytest.mark.timeout(3000)]
SETTINGS = [
    "image.repository=localhost/gpuckpt",
    "snapshots.enabled=true",
    "daemon.turn=2s",
]
STEPS = 30


class Cluster:
    def __init__(self, plane, node):
        self.plane, self.node = plane, node

    def get(self, *words):
        return json.loads(self.plane.do("kubectl", "get", "-ojson", *words))["items"]

    def until(self, condition, seconds=600):
        deadline = time.monotonic() + seconds
        while not (value := condition()):
            assert self.node.machine.poll() is None
            assert time.monotonic() < deadline, self.node.run(
                "tail /var/log/kubelet /var/log/pods/*/*/*"
            )
            time.sleep(2)
        return value

    def install(self, *more):
        flags = [f"--set={it}" for it in (*SETTINGS, *more)]
        self.plane.do("helm", "upgrade", "--install", "-ngpuckpt", "gpuckpt", CHART, *flags)
        self.plane.do(
            "kubectl", "rollout", "status", "-ngpuckpt", "daemonset/gpuckpt", "--timeout=15m"
        )
        self.until(
            lambda: (
                self.get("nodes")[0]["status"]["allocatable"].get("gpuckpt.io/gpu-share") == "32"
            )
        )

    def create(self, namespace, example, kind, arguments):
        """One object of an example's, with a stand-in for its image and its volume."""
        text = (product.ROOT / f"deploy/examples/{example}.yaml").read_text()
        (found,) = (it for it in yaml.safe_load_all(text) if it["kind"] == kind)
        pod = found["spec"]["template"]["spec"]
        (container,) = pod["containers"]
        container |= {"image": "localhost/workload:0.1.0", "args": [*map(str, arguments)]}
        container["resources"]["limits"]["memory"] = "1Gi"
        for probe in (it for name, it in container.items() if name.endswith("Probe")):
            probe |= {"periodSeconds": 10, "timeoutSeconds": 60, "failureThreshold": 60}
        pod["volumes"] = [
            it | {"persistentVolumeClaim": {"claimName": "data"}}
            if "persistentVolumeClaim" in it
            else it
            for it in pod["volumes"]
        ]
        self.plane.do("kubectl", "create", f"-n{namespace}", "--filename=-", given=found)

    def make_namespace(self, name):
        """It enforces `baseline`, and its claim `data` is the node's /data."""
        self.plane.make_namespace(name, "baseline")
        size, modes = {"storage": "1Gi"}, {"accessModes": ["ReadWriteMany"]}
        for kind, called, spec in (
            ("PersistentVolume", name, {"capacity": size, "hostPath": {"path": "/data"}}),
            (
                "PersistentVolumeClaim",
                "data",
                {"resources": {"requests": size}, "volumeName": name},
            ),
        ):
            given = {
                "apiVersion": "v1",
                "kind": kind,
                "metadata": {"name": called},
                "spec": spec | modes,
            }
            self.plane.do("kubectl", "create", f"-n{name}", "--filename=-", given=given)

    def log(self, namespace):
        return self.node.run(f"cat /var/log/pods/{namespace}_*/*/*.log")

    def ask(self, namespace):
        def ready():
            pods = [it["status"] for it in self.get("pods", f"-n{namespace}")]
            return [it for it in pods if any(c["ready"] for c in it.get("containerStatuses", []))]

        body, (pod,) = json.dumps({"model": stand_in.NAME}), self.until(ready)
        said = self.node.run(f"wget -qO- --post-data '{body}' {pod['podIP']}:{PORT}/v1/completions")
        return json.loads(said)["choices"][0]["text"]

    def on_node(self, action):
        said = self.node.run(
            f"GPUCKPT_RUNTIME_DIR=/run/gpuckpt /var/lib/gpuckpt/cdi/*/bin/gpuckpt {action} --json"
        )
        return json.loads(said)

    def parent_of(self, pid):
        return int(self.node.run(f"grep PPid /proc/{pid}/status").split()[1])

    def delete_pods(self, namespace):
        self.plane.do("kubectl", "delete", "pods", "--all", f"-n{namespace}")


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with ControlPlane(folder := tmp_path_factory.mktemp("node")) as plane:
        shared = [f"--kubeconfig={plane.config}", "--leader-elect=false", "--secure-port=0"]
        plane.start("kube-scheduler", *shared)
        plane.start("kube-controller-manager", *shared, "--node-monitor-grace-period=10m")
        cluster = Cluster(plane, Node(plane, folder))
        cluster.until(lambda: cluster.get("nodes"))
        plane.make_namespace("gpuckpt", "privileged")
        cluster.install()
        yield cluster


def test_pods_start_from_snapshots_share_a_card_and_outlast_an_upgrade(cluster):
    cluster.node.run(f"echo {4 * GiB - 428 * MiB} >/run/gpuckpt/cards/0")
    for namespace in "ab":
        cluster.make_namespace(namespace)
        cluster.create(namespace, "vllm", "Deployment", server(128))
        assert cluster.ask(namespace) == "right"
        # The second has the same name, and is in another scope.
        assert "starting the command" in (log := cluster.log(namespace)) and "has saved" in log, log
    cluster.delete_pods("a")
    assert cluster.ask("a") == "right" and "restored snapshot" in cluster.log("a"), cluster.log("a")

    (restored,) = (
        it["pid"] for it in cluster.on_node("top")["workloads"] if it["tier"] == "running"
    )
    rights = "cat /proc/$p/cgroup /proc/$p/attr/current; "
    rights += "grep -E '^(Uid|Gid|Groups|Cap|NoNew|Seccomp:)' /proc/$p/status"
    first = cluster.parent_of(cluster.parent_of(restored))
    its, containers = (cluster.node.run(f"p={pid}; {rights}") for pid in (restored, first))
    assert its == containers and "/kubepods/" in its and "Seccomp:\t2" in its
    assert "cri-containerd.apparmor.d (enforce)" in its

    (old,) = cluster.get("pods", "-ngpuckpt")
    assert sorted(it["state"] for it in cluster.on_node("list")) == ["running", "suspended"]
    cluster.install("daemon.turn=3s")
    assert cluster.get("pods", "-ngpuckpt")[0]["metadata"]["uid"] != old["metadata"]["uid"]
    assert [cluster.ask(it) for it in "bab"] == ["right"] * 3
    for namespace in "ab":
        (pod,) = cluster.get("pods", f"-n{namespace}")
        assert pod["status"]["containerStatuses"][0]["restartCount"] == 0
        cluster.plane.do(
            "kubectl", "delete", "deployment", "llama", f"-n{namespace}", "--cascade=foreground"
        )
    cluster.node.run("rm /run/gpuckpt/cards/0")


def test_a_job_that_is_evicted_goes_on_and_gives_the_undisturbed_losses(cluster, tmp_path):
    cluster.make_namespace("c")
    cluster.node.run("echo 7 >/data/losses.hold")
    cluster.create(
        "c", "training", "Job", [PYTHON, "-m", "tools.devkit.job", "/job/losses", STEPS, 20, 0]
    )
    cluster.until(lambda: cluster.node.run("cat /data/losses").count("\n") == 7)
    cluster.delete_pods("c")
    cluster.until(lambda: "restored snapshot" in cluster.log("c"))
    cluster.node.run("rm /data/losses.hold")
    cluster.until(lambda: cluster.get("jobs", "-nc")[0]["status"].get("succeeded"))
    assert cluster.node.run("cat /data/losses") == undisturbed_losses(tmp_path, STEPS)

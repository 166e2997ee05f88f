"""A real control plane without nodes, and the kubelet's description of its device plugin API."""

import contextlib
import functools
import json
import mmap
import shutil
import subprocess
from pathlib import Path

from tests.support import eventually, new_namespaces
from tools.devkit import product

CHART = product.ROOT / "deploy/helm/gpuckpt"
TOKEN, PORT = "test", 6443


class ControlPlane(contextlib.ExitStack):
    """etcd and kube-apiserver, on the loopback interface of a network namespace of their own."""

    def __init__(self, folder):
        super().__init__()
        self.folder, self.config = folder, folder / "kubeconfig"
        self.enter = self.enter_context(new_namespaces(["--net"], "ip link set lo up"))
        self.config.write_text(json.dumps(kubeconfig("127.0.0.1")))
        (tokens := folder / "tokens").write_text(f"{TOKEN},admin,1,system:masters\n")
        key = folder / "key"
        subprocess.run(["openssl", "genrsa", "-out", key], check=True, capture_output=True)
        self.start("etcd", f"--data-dir={folder}/etcd")
        self.start(
            "kube-apiserver",
            "--etcd-servers=http://127.0.0.1:2379",
            f"--cert-dir={folder}/certificates",
            f"--secure-port={PORT}",
            "--bind-address=127.0.0.1",
            "--advertise-address=10.0.2.2",
            "--service-cluster-ip-range=10.96.0.0/16",
            f"--service-account-key-file={key}",
            f"--service-account-signing-key-file={key}",
            "--service-account-issuer=test",
            f"--token-auth-file={tokens}",
            "--allow-privileged=true",
            "--disable-admission-plugins=ServiceAccount",
        )
        eventually(lambda: self.run("kubectl", "get", "--raw=/readyz").returncode == 0, 100)

    def start(self, *words):
        with (self.folder / f"{words[0]}.log").open("w") as log:
            process = subprocess.Popen([*self.enter, *words], stdout=log, stderr=log)
        self.enter_context(process)
        self.callback(process.kill)
        return process

    def run(self, program, *words, given=None):
        words = [
            *self.enter,
            "env",
            f"HOME={self.folder}",
            program,
            f"--kubeconfig={self.config}",
            *map(str, words),
        ]
        return subprocess.run(words, input=given, capture_output=True, text=True)

    def do(self, program, *words, given=None):
        """It must succeed without a warning, such as PodSecurity's."""
        done = self.run(program, *words, given=given and json.dumps(given))
        assert (done.returncode, done.stderr) == (0, ""), done
        return done.stdout

    def make_namespace(self, name, level):
        modes = {f"pod-security.kubernetes.io/{mode}": level for mode in ("enforce", "warn")}
        namespace = {
            "apiVersion": "v1",
            "kind": "Namespace",
            "metadata": {"name": name, "labels": modes},
        }
        self.do("kubectl", "create", "--filename=-", given=namespace)


def kubeconfig(host):
    return {
        "apiVersion": "v1",
        "kind": "Config",
        "current-context": "test",
        "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
        "users": [{"name": "test", "user": {"token": TOKEN}}],
        "clusters": [
            {
                "name": "test",
                "cluster": {"server": f"https://{host}:{PORT}", "insecure-skip-tls-verify": True},
            }
        ],
    }


@functools.cache
def device_plugin_api():
    """Its descriptor, which is compiled into the kubelet. That program is read, never run."""
    from google.protobuf import descriptor_pb2, descriptor_pool

    name = b"staging/src/k8s.io/kubelet/pkg/apis/deviceplugin/v1beta1/api.proto"
    with (
        Path(shutil.which("kubelet")).open("rb") as file,
        mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as data,
    ):
        start = data.find(b"\n" + bytes([len(name)]) + name)
        end = data.find(last := b"b\x06proto3", start) + len(last)
        described = descriptor_pb2.FileDescriptorProto.FromString(data[start:end])
    return descriptor_pool.DescriptorPool().Add(described)

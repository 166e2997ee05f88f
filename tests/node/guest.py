"""A Kubernetes node in QEMU: Debian's kernel with AppArmor, containerd, runc and a kubelet."""

import json
import re
import shutil
import socket
import subprocess

from tests.kubernetes import kubeconfig
from tests.node import images
from tools.devkit import product
from tools.devkit.namespaces import network_of

PACKAGES, SHELL_PORT = product.ROOT / ".ci/tools/node", 2222
MODULES = """virtio_pci virtio_blk virtio_net crc32c_generic ext4 overlay veth
    unix_diag inet_diag tcp_diag udp_diag raw_diag af_packet_diag netlink_diag"""
CONTAINERD = """
version = 2
[plugins."io.containerd.grpc.v1.cri"]
sandbox_image = "localhost/pause:0.1.0"
enable_cdi = true
"""
KUBELET = {
    "apiVersion": "kubelet.config.k8s.io/v1beta1",
    "kind": "KubeletConfiguration",
    "cgroupDriver": "cgroupfs",
    "makeIPTablesUtilChains": False,
    "resolvConf": "",
    "runtimeRequestTimeout": "15m",
}
NETWORK = {
    "cniVersion": "1.0.0",
    "name": "pods",
    "plugins": [{"type": "ptp", "ipam": {"type": "host-local", "subnet": "10.88.0.0/24"}}],
}
FIRST_INIT = """#!/bin/sh -e
for module in /modules/*; do insmod $module; done
mount -t devtmpfs dev /dev && mount -t ext4 /dev/vda /disk && exec switch_root /disk /init
"""
# The shell on a port is reached only from the control plane's own network namespace.
INIT = f"""#!/bin/sh
export PATH=/usr/bin:/bin:/sbin
mount -t proc proc /proc; mount -t sysfs sys /sys; mount -t devtmpfs dev /dev
mkdir /dev/pts /dev/shm; mount -t devpts pts /dev/pts; mount -t tmpfs shm /dev/shm
mount -t securityfs security /sys/kernel/security
mount -t cgroup2 cgroup /sys/fs/cgroup; mount -t tmpfs -o mode=755 run /run; mount --make-rshared /
echo 1 >/proc/sys/kernel/yama/ptrace_scope
hostname node; ip link set lo up; ip link set eth0 up; ip addr add 10.0.2.15/24 dev eth0
ip route add default via 10.0.2.2
mkdir -p -m 777 /run/gpuckpt/cards /data
nc -ll -p {SHELL_PORT} -e sh &
containerd >/var/log/containerd 2>&1 &
until ctr version; do sleep 1; done
for image in /images/*; do ctr -n k8s.io images import $image; done
kubelet --config=/etc/kubelet.json --kubeconfig=/etc/kubeconfig \\
    --node-labels=gpuckpt.io/enabled=true >/var/log/kubelet 2>&1 &
while :; do wait; sleep 1; done
"""


def write(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text if isinstance(text, str) else json.dumps(text))
    path.chmod(0o755)


def write_initramfs(folder):
    """It has each module after those that it needs."""
    files, order = {it.stem.replace("-", "_"): it for it in PACKAGES.rglob("*.ko")}, []

    def add(name):
        needs = re.search(rb"depends=([\w,-]*)\0", files[name].read_bytes())[1].decode()
        for other in filter(None, needs.replace("-", "_").split(",")):
            add(other)
        order.extend({name} - set(order))

    for name in MODULES.split():
        add(name)
    images.add_busybox(root := folder / "initramfs")
    for name in ("modules", "dev", "disk"):
        (root / name).mkdir()
    for place, name in enumerate(order):
        shutil.copy(files[name], root / f"modules/{place:02}.ko")
    write(root / "init", FIRST_INIT)
    subprocess.run("find . | busybox cpio -o -H newc >../initrd", shell=True, cwd=root, check=True)


def write_disk(folder):
    images.add_busybox(root := folder / "disk")
    for name in ("containerd", "containerd-shim-runc-v2", "ctr"):
        images.copy(PACKAGES / "usr/bin" / name, root, f"/usr/bin/{name}")
    for name in ("kubelet", "runc", "mount", "umount"):
        images.copy(shutil.which(name), root, f"/usr/bin/{name}")
    for name in ("ptp", "host-local", "loopback"):
        images.copy(PACKAGES / "usr/lib/cni" / name, root, f"/opt/cni/bin/{name}")
    images.copy(PACKAGES / "sbin/apparmor_parser", root, "/sbin/apparmor_parser")
    # The CDI hook runs on the node.
    for name in ("libgcc_s.so.1", "libm.so.6"):
        images.copy(f"/lib/x86_64-linux-gnu/{name}", root)
    for name in ("proc", "sys", "dev", "run", "tmp", "var/log"):
        (root / name).mkdir(parents=True)
    (root / "var/run").symlink_to("/run")
    (root / "usr/lib").mkdir()
    (root / "usr/lib/cni").symlink_to("/opt/cni/bin")
    for name, text in {
        "init": INIT,
        "etc/containerd/config.toml": CONTAINERD,
        "etc/cni/net.d/pods.conflist": NETWORK,
        "etc/kubelet.json": KUBELET,
        "etc/kubeconfig": kubeconfig("10.0.2.2"),
        "etc/passwd": "root:x:0:0::/:/bin/sh\n",
        "etc/hosts": "127.0.0.1 localhost\n",
        "etc/resolv.conf": "",
    }.items():
        write(root / name, text)
    images.write_all(folder, root / "images")
    subprocess.run(["mke2fs", "-qt", "ext4", "-d", root, folder / "disk.img", "8G"], check=True)


class Node:
    """It joins the `cluster`, and ends with that."""

    def __init__(self, cluster, folder):
        write_initramfs(folder)
        write_disk(folder)
        (kernel,) = PACKAGES.glob("boot/vmlinuz-*")
        self.machine = cluster.start(
            *("qemu-system-x86_64", "-accel", "tcg", "-cpu", "max", "-smp", "2", "-m", "5G"),
            *("-nodefaults", "-display", "none", "-serial", f"file:{folder}/console", "-no-reboot"),
            *(
                "-kernel",
                kernel,
                "-initrd",
                folder / "initrd",
                "-append",
                "console=ttyS0 panic=1 mitigations=off",
            ),
            *("-drive", f"file={folder}/disk.img,format=raw,if=virtio,cache=unsafe"),
            *(
                "-nic",
                f"user,model=virtio-net-pci,hostfwd=tcp:127.0.0.1:{SHELL_PORT}-:{SHELL_PORT}",
            ),
        )

    def run(self, script):
        """What a shell on the node prints."""
        with (
            network_of(self.machine.pid),
            socket.create_connection(("127.0.0.1", SHELL_PORT), 300) as shell,
        ):
            shell.sendall(f"exec 2>&1; {script}\nexit\n".encode())
            return shell.makefile(errors="replace").read()

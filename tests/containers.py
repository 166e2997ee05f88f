"""Runs containers with real runc and rootless podman, from an image without gpuckpt."""

import contextlib
import json
import os
import shutil
import signal
import subprocess
from pathlib import Path

from tests.support import NOBODY, eventually, new_namespaces
from tools.devkit import product, stand_in
from tools.devkit.namespaces import network_of

USER, PORT = 1000, 8000
PYTHON = "/usr/bin/python3"
# The image's programs are this machine's own, mounted read-only.
SYSTEM = [it for it in ("/usr/bin", "/usr/lib", "/usr/lib64") if os.path.isdir(it)]
DOCKERS_CAPABILITIES = [
    "CHOWN",
    "DAC_OVERRIDE",
    "FSETID",
    "FOWNER",
    "MKNOD",
    "NET_RAW",
    "SETGID",
    "SETUID",
    "SETFCAP",
    "SETPCAP",
    "NET_BIND_SERVICE",
    "SYS_CHROOT",
    "KILL",
    "AUDIT_WRITE",
]
# The runtimes then leave the machine's cgroups, network and /run alone.
SANDBOX = """
for place in $(findmnt -rno TARGET -R /sys/fs/cgroup); do mount -o remount,bind,ro $place; done
mount -t tmpfs -o mode=1777 tmpfs /run
"""


def server(weights_mib=8):
    return [PYTHON, "-m", stand_in.__name__, str(PORT), str(weights_mib), "0"]


RUN = ["gpuckpt", "run", "--repo=daemon", "--name=model"]
SERVE = [*RUN, f"--snapshot-when-ready=http://127.0.0.1:{PORT}/health", "--", *server()]
JOB = [PYTHON, "-m", "tools.devkit.job", "/data/losses", 20, 20, 40]
TRAIN = [*RUN, "--snapshot-every=1h", "--keep=1", "--", *JOB]


def saved(runtimes, **options):
    """Has a first container take a snapshot, and removes it."""
    first = runtimes.runc(*SERVE, **options)
    first.await_line("the daemon has saved")
    assert first.ask() == "right"
    first.remove()


def write_image(root):
    """What it has of its own: the stand-ins of tools/devkit, and the simulated driver."""
    shutil.copytree(product.ROOT / "tools/devkit", root / "app/tools/devkit")
    shutil.copy(product.ROOT / "tests/programs/server.py", root / "app")
    for name in ("floats", "support"):
        (root / "app/tests").mkdir(exist_ok=True)
        shutil.copy(product.ROOT / f"tests/{name}.py", root / "app/tests")
    shutil.copytree(product.SIMULATED_DRIVER, root / "driver")
    (root / "driver/libnvidia-ml.so.1").unlink()
    (root / "driver/libnvidia-ml.so.1").symlink_to("libcuda.so.1")
    (root / "etc/alternatives").mkdir(parents=True)
    (root / "etc/alternatives/awk").symlink_to(os.path.realpath(shutil.which("awk")))
    for name in ("tmp", "var/tmp"):
        (root / name).mkdir(parents=True)
        (root / name).chmod(0o1777)
    for name in ("bin", "lib", "lib64"):
        (root / name).symlink_to(f"usr/{name}")


class Container:
    def __init__(self, process, log):
        self.process, self.log = process, log

    def said(self):
        return self.log.read_text()

    def await_line(self, text):
        with contextlib.suppress(AssertionError):
            eventually(lambda: text in self.said() or self.process.poll() is not None, 60)
        assert text in self.said(), self.said()

    def ask(self, model=stand_in.NAME):
        """One token of its stand-in server's."""
        with network_of(self.pid):
            eventually(lambda: stand_in.is_listening(PORT) or self.process.poll() is not None)
            assert self.process.poll() is None, self.said()
            try:
                return stand_in.ask(PORT, model)
            except OSError as error:
                raise AssertionError(self.said()) from error

    def remove(self):
        with contextlib.suppress(ProcessLookupError):
            if self.process.poll() is None:
                os.kill(self.pid, signal.SIGKILL)
        self.process.wait(30)


class Runtimes(contextlib.ExitStack):
    """Each container ends with the test. `folder` must be one that every user can pass through."""

    def __init__(self, folder, cards):
        super().__init__()
        self.folder, self.count = folder, 0
        self.image, self.data, self.spec = folder / "image", folder / "data", folder / "cdi/a.json"
        write_image(self.image)
        for shared in (self.data, cards, folder / "home"):
            shared.mkdir(exist_ok=True)
            shared.chmod(0o777)
        self.volumes = [(it, it, "ro") for it in SYSTEM]
        self.volumes += [(self.data, "/data", "rw"), (cards, "/cards", "rw")]
        self.variables = {
            "PATH": "/usr/local/bin:/usr/bin:/driver",
            "PYTHONPATH": "/app",
            "LD_LIBRARY_PATH": "/driver",
            "SIMCUDA_CARDS": "/cards",
        }
        product.gpuckpt("cdi", "--output", self.spec, "--dir", folder / "copies", "--scope=a,b")
        self.enter = self.enter_context(new_namespaces(["--mount", "--net"], SANDBOX))

    def edits(self, devices):
        """What a runtime with CDI takes from the spec. runc leaves that to its caller."""
        spec = json.loads(self.spec.read_text())
        parts = [it["containerEdits"] for it in spec["devices"] if it["name"] in devices]
        parts.append(spec["containerEdits"])
        return {key: [it for part in parts for it in part.get(key, [])] for key in parts[-1]}

    def config(self, command, devices, user, capabilities, denied, variables):
        edits, bits = self.edits(devices), [f"CAP_{it}" for it in capabilities]
        binds = [(str(source), place, ["rbind", mode]) for source, place, mode in self.volumes]
        binds += [(it["hostPath"], it["containerPath"], it["options"]) for it in edits["mounts"]]
        kinds = {
            "/proc": "proc",
            "/dev": "tmpfs",
            "/dev/shm": "tmpfs",
            "/tmp": "tmpfs",
            "/var/tmp": "tmpfs",
        }
        held = dict.fromkeys(("effective", "permitted"), [] if user else bits)
        variables = [f"{name}={value}" for name, value in (self.variables | variables).items()]
        return {
            "ociVersion": "1.0.2",
            "root": {"path": str(self.image), "readonly": True},
            "process": {
                "args": [*map(str, command)],
                "cwd": "/",
                "env": variables + edits["env"],
                "user": {"uid": user, "gid": user},
                "capabilities": {"bounding": bits, **held},
                "noNewPrivileges": True,
            },
            "mounts": [
                *({"destination": at, "type": kind, "source": kind} for at, kind in kinds.items()),
                *({"destination": at, "source": it, "options": how} for it, at, how in binds),
            ],
            "hooks": {
                it["hookName"]: [{"path": it["path"], "args": it["args"]}] for it in edits["hooks"]
            },
            "linux": {
                "namespaces": [
                    {"type": it} for it in ("pid", "network", "ipc", "uts", "mount", "cgroup")
                ],
                "readonlyPaths": ["/proc/sys"],
                "seccomp": {
                    "defaultAction": "SCMP_ACT_ALLOW",
                    "syscalls": [
                        {"names": ["pidfd_getfd", "unshare", *denied], "action": "SCMP_ACT_ERRNO"}
                    ],
                },
            },
        }

    def runc(
        self,
        *command,
        devices=("library",),
        user=USER,
        capabilities=(),
        denied=(),
        change=dict,
        **variables,
    ):
        (bundle := self._new_folder()).chmod(0o755)
        config = self.config(command, devices, user, capabilities, denied, variables)
        change(config)
        (bundle / "config.json").write_text(json.dumps(config))
        runc = [shutil.which("runc"), "--root=/run/runc", "--rootless=true"]
        words = [*runc, "run", f"--bundle={bundle}", f"--pid-file={bundle}/pid", bundle.name]
        container = self._start(words, bundle)
        container.exec = lambda *words: subprocess.run(
            [*self.enter, *runc, "exec", bundle.name, *words], capture_output=True, text=True
        )
        return container

    def podman(self, *command, device="library", **variables):
        """Rootless. The user has the image's folder, as they would have their own storage."""
        home, own = self.folder / "home", self._new_folder()
        subprocess.run(["chown", "-R", f"{NOBODY}:{NOBODY}", self.image, own], check=True)
        # A podman that runs makes and removes files in there.
        os.chown(home, NOBODY, NOBODY)
        # Its installation may lie in root's home.
        tools = Path("/run/tools")
        installed = Path(shutil.which("podman")).resolve().parents[1]
        script = f'[ -d {tools} ] || mount --mkdir --bind "$0" {tools}'
        subprocess.run([*self.enter, "sh", "-c", script, installed], check=True)
        (settings := own / "containers.conf").write_text(
            '[engine]\nhelper_binaries_dir = ["/usr/lib/podman"]\nlock_type = "file"\n'
        )
        words = ["setpriv", f"--reuid={NOBODY}", f"--regid={NOBODY}", "--clear-groups", "env", "-i"]
        words += [f"HOME={home}", f"XDG_RUNTIME_DIR={home}", f"CONTAINERS_CONF={settings}"]
        words += [
            "PATH=/usr/bin",
            tools / "bin/podman",
            f"--root={home}/root",
            "--storage-driver=vfs",
        ]
        words += [
            "--cgroup-manager=cgroupfs",
            "--events-backend=none",
            f"--cdi-spec-dir={self.spec.parent}",
        ]
        words += [f"--runtime={tools}/bin/runc", f"--conmon={tools}/bin/conmon", "run", "--rm"]
        words += ["--network=none", f"--device=gpuckpt.io/runtime={device}", f"--pidfile={own}/pid"]
        words += [f"--volume={source}:{place}:{mode}" for source, place, mode in self.volumes]
        words += [f"--env={name}={value}" for name, value in (self.variables | variables).items()]
        self.callback(self._end_podmans_pause, home)
        return self._start([*words, "--rootfs", self.image, *command], own)

    def _end_podmans_pause(self, home):
        for file in home.glob("libpod/tmp/pause.pid"):
            with contextlib.suppress(ProcessLookupError):
                os.kill(int(file.read_text()), signal.SIGKILL)
            file.unlink()

    def _new_folder(self):
        self.count += 1
        (folder := self.folder / f"container-{self.count}").mkdir()
        return folder

    def _start(self, words, folder):
        with (folder / "log").open("a") as log:
            process = subprocess.Popen(
                [*self.enter, *words], stdin=subprocess.DEVNULL, stdout=log, stderr=log
            )
        container, pid = Container(process, folder / "log"), folder / "pid"
        eventually(lambda: (pid.exists() and pid.read_text()) or process.poll() is not None)
        assert pid.exists(), container.said()
        container.pid = int(pid.read_text())
        self.callback(container.remove)
        return container


def output_of(container):
    assert container.process.wait(60) == 0, container.said()
    return container.said()

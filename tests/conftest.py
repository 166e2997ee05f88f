"""Chooses the driver, and starts programs under the real libgpuckpt.so."""

import contextlib
import functools
import os
import shutil
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import cloudpickle
import pytest

from tests import floats, sharing, support
from tests.containers import Runtimes
from tests.servers import Servers, criu_works
from tools.devkit import product, s3
from tools.devkit.cuda import Cuda, GiB, MiB
from tools.devkit.remote import Remote
from tools.devkit.services import Daemon, Keeper

sys.path.insert(0, str(product.PACKAGES))
cloudpickle.register_pickle_by_value(floats)
cloudpickle.register_pickle_by_value(sharing)
cloudpickle.register_pickle_by_value(support)


def pytest_addoption(parser):
    parser.addoption("--gpu", action="store_true", help="use the real driver")
    parser.addoption("--node", action="store_true", help="also run a Kubernetes node in QEMU")


def pytest_configure(config):
    # A background job ignores these, and so would the programs. A handler is not inherited.
    for number in (signal.SIGINT, signal.SIGQUIT, signal.SIGHUP):
        if signal.getsignal(number) == signal.SIG_IGN:
            signal.signal(number, lambda *_: None)
    if not config.getoption("--gpu"):
        os.environ["LD_LIBRARY_PATH"] = str(product.SIMULATED_DRIVER)
        os.environ["PATH"] = f"{product.SIMULATED_DRIVER}:{os.environ['PATH']}"


def pytest_collection_modifyitems(config, items):
    unwanted = ["sim" if config.getoption("--gpu") else "gpu"]
    unwanted += [] if config.getoption("--node") else ["node"]
    others = {item for item in items if any(map(item.get_closest_marker, unwanted))}
    config.hook.pytest_deselected(items=[*others])
    items[:] = [item for item in items if item not in others]
    for item in items:
        if item.get_closest_marker("root") and os.geteuid():
            item.add_marker(pytest.mark.skip(reason="this needs root"))
        if "servers" in item.fixturenames:
            item.add_marker(pytest.mark.serial)
        # The programs then need not import pytest.
        cloudpickle.register_pickle_by_value(sys.modules[item.module.__name__])


@pytest.fixture(scope="session")
def on_gpu(pytestconfig):
    return pytestconfig.getoption("--gpu")


@pytest.fixture(autouse=True)
def runtime_dir(tmp_path, monkeypatch):
    monkeypatch.setenv("GPUCKPT_RUNTIME_DIR", str(tmp_path / "runtime"))
    return tmp_path / "runtime"


@pytest.fixture
def public():
    """A folder that every user can pass through."""
    with tempfile.TemporaryDirectory() as folder:
        os.chmod(folder, 0o755)
        yield Path(folder)


@pytest.fixture
def as_user(public):
    """Runs the command as another user."""
    command = shutil.copy(product.COMMAND, public)

    def as_user(user, *words):
        options = {"user": user, "group": user, "capture_output": True, "text": True}
        return subprocess.run([command, *map(str, words)], **options)

    return as_user


@pytest.fixture
def start():
    """Starts a program that does as it is told. It ends with the test."""
    with contextlib.ExitStack() as programs:

        def start(preload=True, cuda=True, **options):
            program = programs.enter_context(Remote(preload, **options))
            program(Cuda.start if cuda else lambda cu: None)
            return program

        yield start


@pytest.fixture
def cards(tmp_path, monkeypatch):
    """Programs that start after this fixture share the simulated cards."""
    (cards := tmp_path / "cards").mkdir()
    monkeypatch.setenv("SIMCUDA_CARDS", str(cards))
    return cards


@pytest.fixture
def start_keeper(cards):
    """Starts a keeper. It ends with the test."""
    with contextlib.ExitStack() as keepers:
        yield lambda *flags, **variables: keepers.enter_context(Keeper(*flags, **variables))


@pytest.fixture
def keeper(start_keeper):
    return start_keeper()


@pytest.fixture
def start_daemon(cards):
    """Starts a daemon with short turns. It ends with the test."""
    with contextlib.ExitStack() as daemons:

        def start_daemon(*flags, turn="500ms", keeper=False):
            flags = ["--turn", turn, *["--no-keeper"] * (not keeper), *flags]
            return daemons.enter_context(Daemon(*flags))

        yield start_daemon


@pytest.fixture
def daemon(start_daemon):
    return start_daemon()


@pytest.fixture
def sharer(start):
    """Starts a program that shares its GPU, as a workload of its own."""

    def sharer(name, launcher=(), cuda=True, **variables):
        launcher = [*launcher, product.COMMAND, "run", "--"]
        variables = {"GPUCKPT_SHARE": 1, "GPUCKPT_NAME": name, **variables}
        return start(preload=False, cuda=cuda, launcher=launcher, **variables)

    return sharer


@pytest.fixture
def fill_gpu(start, on_gpu, cards):
    """Has another program take the first GPU, and returns a function that ends that."""

    def take(cu, leave):
        for size in (16 * GiB, GiB, 64 * MiB, 2 * MiB):
            with contextlib.suppress(Exception):
                while cu.free_bytes() >= leave + size:
                    cu.get("cuMemAlloc_v2", size)

    def fill_gpu(leave=16 * MiB):
        if not on_gpu:
            (cards / "0").write_text(f"{4 * GiB - leave}\n")
            return (cards / "0").unlink
        other = start(preload=False)
        other(take, leave)
        return lambda: other(lambda cu: cu.cuDevicePrimaryCtxReset_v2(0))

    return fill_gpu


@pytest.fixture
def app(start):
    return start()


@pytest.fixture(params=[True, False], ids=["preloaded", "plain"])
def either(start, request):
    """A program with the library, and one without: both must behave alike."""
    return start(preload=request.param)


@pytest.fixture
def spawn():
    """Starts any command, with pipes. It ends with the test."""
    with contextlib.ExitStack() as programs:

        def spawn(*words, preload=True, **variables):
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
            env = product.environment(preload, **variables)
            program = subprocess.Popen(words, env=env, process_group=0, **pipes)
            programs.enter_context(program)
            programs.enter_context(contextlib.suppress(ProcessLookupError))
            programs.callback(os.killpg, program.pid, signal.SIGKILL)
            return program

        yield spawn


@pytest.fixture
def begin(spawn):
    """Starts the gpuckpt command, and does not wait for it."""
    return lambda *words: spawn(product.COMMAND, *map(str, words), preload=False)


@pytest.fixture
def servers(tmp_path):
    if not criu_works():
        pytest.skip("this needs root, and CRIU 4 on the PATH or in GPUCKPT_CRIU")
    with Servers(tmp_path) as servers:
        yield servers


@pytest.fixture
def runtimes(public, monkeypatch):
    """Its containers, and programs that start after this fixture, share the simulated cards."""
    if os.geteuid() or not all(map(shutil.which, ("runc", "podman"))):
        pytest.skip("this needs root, runc and podman")
    monkeypatch.setenv("GPUCKPT_RUNTIME_DIR", str(public / "runtime"))
    monkeypatch.setenv("SIMCUDA_CARDS", str(public / "cards"))
    with Runtimes(public, public / "cards") as runtimes:
        yield runtimes


@pytest.fixture
def start_broker(runtimes):
    """Starts a daemon that keeps snapshots for those containers. It ends with the test."""
    if not criu_works():
        pytest.skip("this needs CRIU 4")
    with contextlib.ExitStack() as daemons:

        def start_broker(repo=runtimes.folder / "repo", keeper=False):
            flags = [f"--repo={repo}", f"--cache={runtimes.folder / 'cache'}", "--turn=500ms"]
            return daemons.enter_context(Daemon(*flags, *["--no-keeper"] * (not keeper)))

        yield start_broker


@pytest.fixture
def broker(start_broker):
    return start_broker()


@pytest.fixture
def snapshots(runtimes):
    """Lists those that it has."""
    return lambda: product.gpuckpt("repo", "list", runtimes.folder / "repo")


@pytest.fixture(scope="session")
def s3_port(tmp_path_factory):
    if not shutil.which("weed"):
        pytest.skip("this needs SeaweedFS's weed")
    with s3.seaweedfs(tmp_path_factory.mktemp("s3")) as port:
        yield port


@pytest.fixture
def gateway(s3_port):
    with s3.gateway_to(s3_port) as gateway:
        yield gateway


@pytest.fixture(scope="session")
def build(tmp_path_factory):
    """Compiles one of tests/programs."""
    folder = tmp_path_factory.mktemp("programs")

    @functools.cache
    def build(name, shared=False, cuda=False):
        source, output = Path(__file__).parent / "programs" / f"{name}.c", folder / name
        flags = ["-shared"] * shared + [product.SIMULATED_DRIVER / "libcuda.so.1"] * cuda
        subprocess.run(
            ["cc", "-Wall", "-Werror", "-fPIC", source, "-o", output, *flags], check=True
        )
        return str(output)

    return build

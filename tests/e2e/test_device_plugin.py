"""The device plugin over its gRPC socket, with the messages of a real kubelet."""

import contextlib
import queue
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.kubernetes import device_plugin_api
from tests.support import complaint
from tools.devkit import product

pytestmark = [
    pytest.mark.sim,
    pytest.mark.skipif(not shutil.which("kubelet"), reason="this needs a kubelet's file"),
]
GPUS = [f"GPU-{it * 4}-{it * 2}-{it * 2}-{it * 2}-{it * 6}" for it in ("a0", "a1", "a2", "a3")]


def messages_of(service, name):
    from google.protobuf.message_factory import GetMessageClass

    method = device_plugin_api().services_by_name[service].methods_by_name[name]
    return method, GetMessageClass(method.input_type), GetMessageClass(method.output_type)


class Kubelet(contextlib.ExitStack):
    """Takes one plugin's registration, and calls it."""

    def __init__(self, folder):
        import grpc

        super().__init__()
        method, request, answer = messages_of("Registration", "Register")
        registrations = queue.Queue()
        handler = grpc.unary_unary_rpc_method_handler(
            lambda it, _: registrations.put(it) or answer(),
            request.FromString,
            answer.SerializeToString,
        )
        service = grpc.method_handlers_generic_handler(
            method.containing_service.full_name, {method.name: handler}
        )
        server = grpc.server(ThreadPoolExecutor(1), [service])
        server.add_insecure_port(f"unix://{folder}/kubelet.sock")
        server.start()
        self.callback(lambda: server.stop(0).wait())
        self.registration = registrations.get(timeout=30)
        # The kubelet names that authority too.
        options = [("grpc.default_authority", "localhost")]
        self.channel = self.enter_context(
            grpc.insecure_channel(f"unix://{folder}/{self.registration.endpoint}", options)
        )

    def call(self, name, **fields):
        method, request, answer = messages_of("DevicePlugin", name)
        kind = self.channel.unary_stream if method.server_streaming else self.channel.unary_unary
        path = f"/{method.containing_service.full_name}/{name}"
        return kind(path, request.SerializeToString, answer.FromString)(
            request(**fields), timeout=30
        )

    def shares(self):
        return next(self.call("ListAndWatch")).devices

    def allocate(self, *shares):
        (grant,) = self.call(
            "Allocate", container_requests=[{"devices_ids": shares}]
        ).container_responses
        return dict(grant.envs), [it.name for it in grant.cdi_devices]


@pytest.fixture
def plugin(begin, public):
    return lambda *flags: begin("device-plugin", f"--kubelet-dir={public}", *flags)


def test_it_registers_with_each_new_kubelet_and_offers_the_same_shares(plugin, public):
    plugin("--shares=3")
    lists = []
    for _ in range(2):
        with Kubelet(public) as kubelet:
            said = kubelet.registration
            assert (said.version, said.resource_name) == ("v1beta1", "gpuckpt.io/gpu-share")
            assert said.options == kubelet.call("GetDevicePluginOptions")
            assert (
                said.options.get_preferred_allocation_available
                and not said.options.pre_start_required
            )
            kubelet.call("PreStartContainer")
            lists.append([(it.ID, it.health) for it in kubelet.shares()])
        for file in public.iterdir():
            file.unlink()
    assert lists == [[(f"{gpu}::{n}", "Healthy") for gpu in GPUS for n in range(3)]] * 2


def test_containers_are_spread_over_the_gpus_and_two_shares_are_of_two(plugin, public):
    def prefer(count, required=()):
        wish = {
            "available_deviceIDs": free,
            "must_include_deviceIDs": required,
            "allocation_size": count,
        }
        (answer,) = kubelet.call(
            "GetPreferredAllocation", container_requests=[wish]
        ).container_responses
        for share in answer.deviceIDs:
            free.remove(share)
        return [GPUS.index(it.partition("::")[0]) for it in answer.deviceIDs]

    plugin()
    with Kubelet(public) as kubelet:
        free = [it.ID for it in kubelet.shares()]
        assert [prefer(1) for _ in range(5)] == [[0], [1], [2], [3], [0]]
        assert prefer(2, [f"{GPUS[1]}::7"]) == [1, 2]
        free = [it for it in free if it.startswith(GPUS[3])]
        assert prefer(2) == [3, 3]


def test_a_container_gets_its_gpus_by_variable_or_by_cdi_and_gpuckpt_by_a_device_of_the_spec(
    plugin, public, tmp_path
):
    import grpc

    shares = [f"{GPUS[0]}::0", f"{GPUS[0]}::1", f"{GPUS[2]}::0"]
    first = plugin()
    with Kubelet(public) as kubelet:
        variables, (ours,) = kubelet.allocate(*shares)
        assert variables == {"NVIDIA_VISIBLE_DEVICES": f"{GPUS[0]},{GPUS[2]}"}
        with pytest.raises(grpc.RpcError, match="no share"):
            kubelet.allocate("GPU-other::0")
    first.kill()
    assert (
        ours
        in product.gpuckpt("cdi", f"--output={tmp_path}/a.json", f"--dir={tmp_path}/a")["devices"]
    )
    plugin("--gpu-kind=nvidia.com/gpu")
    with Kubelet(public) as kubelet:
        assert kubelet.allocate(*shares) == (
            {},
            [ours, *(f"nvidia.com/gpu={GPUS[n]}" for n in (0, 2))],
        )


def test_a_missing_folder_is_named(tmp_path):
    assert "--kubelet-dir" in complaint("device-plugin", f"--kubelet-dir={tmp_path}/none")

"""What vLLM's own code does with our settings on a GPU. CUDA's streams and NCCL have stand-ins."""

import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor
from importlib.util import find_spec
from types import SimpleNamespace
from unittest.mock import MagicMock, patch

import pytest
import torch

from nemo_rl.base import ports
from nemo_rl.distributed import placement
from nemo_rl.distributed.cluster import Node
from nemo_rl.distributed.shape import Shape

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not find_spec("vllm"), reason="needs the vllm extra")]


@pytest.fixture(scope="module")
def apart():
    """Calls a function in another process, because importing vLLM changes torch."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        yield lambda *call: pool.submit(*call).result()


def threads_that_vllm_sets(on_gpus, users):
    from vllm.utils.torch_utils import OMP_NUM_THREADS_SET_BY_VLLM, set_torch_threads_for_runtime

    node, asked = Node(None, 0, "node", "127.0.0.1", 16, ["0"] * on_gpus), []
    with patch.dict(os.environ, OMP_NUM_THREADS=users):
        (place,) = placement.place_generator(Shape(on_gpus, (1,), (1,)), [node])
        names = place.environment.keys() & {"OMP_NUM_THREADS", OMP_NUM_THREADS_SET_BY_VLLM}
        os.environ.update({name: place.environment[name] for name in names})
        with patch.multiple(torch, get_num_threads=lambda: 16, set_num_threads=asked.append):
            set_torch_threads_for_runtime()
    return asked


@pytest.mark.parametrize(("on_gpus", "users", "expected"), [(True, "", [1]), (True, "4", []), (False, "", [])])
def test_vllm_on_a_gpu_drops_our_threads_but_not_the_users(apart, on_gpus, users, expected):
    assert apart(threads_that_vllm_sets, on_gpus, users) == expected


def streams_set_by_joining():
    from vllm.utils import torch_utils

    from nemo_rl.generation.vllm import weight_transfer

    def communicator(*_, **__):  # the real one asks for the stream to warm up on
        return SimpleNamespace(stream=torch_utils.current_stream(), disabled=False)

    streams = []
    with (
        patch.multiple(torch.cuda, current_device=lambda: 0, current_stream=lambda: "ours", Stream=MagicMock()),
        patch("vllm.platforms.current_platform"),
        patch.object(torch_utils, "prev_set_stream", lambda stream: streams.append(stream == "ours")),
        patch.multiple(weight_transfer, PyNcclCommunicator=communicator, StatelessProcessGroup=MagicMock()),
    ):
        weight_transfer.Rendezvous("127.0.0.1", ports.hold("127.0.0.1"), 1).join_as_sender()
    return streams


def test_the_sender_stays_on_its_stream_when_it_joins_vllms_group(apart):
    assert apart(streams_set_by_joining) == [True]


def broadcasts_and_what_arrives(bucket, size):
    from vllm.distributed.weight_transfer import packed_tensor

    from nemo_rl.generation.vllm import weight_transfer

    wire, arrived, cpu = [], {}, torch.device("cpu")
    with (
        patch.object(weight_transfer, "PACK_BYTES", size),
        patch.multiple(torch.cuda, Stream=MagicMock(), stream=MagicMock(), current_stream=MagicMock()),
        patch.multiple(torch, Event=MagicMock(), accelerator=MagicMock()),
        patch.object(torch.Tensor, "record_stream"),
    ):
        sender = SimpleNamespace(device=cpu, broadcast=lambda tensor, src: wire.append(tensor.clone()))
        weight_transfer.broadcast(sender, bucket)
        sent, told = len(wire), weight_transfer.announcement(bucket)
        agreed = weight_transfer.Rendezvous("127.0.0.1", 1, 2).for_replica(1)
        assert agreed["packed"]
        kinds = zip(told["shapes"], (getattr(torch, name) for name in told["dtype_names"]), strict=True)
        receiver = SimpleNamespace(broadcast=lambda tensor, src: tensor.copy_(wire.pop(0)))
        packed_tensor.packed_nccl_broadcast_consumer(
            zip(told["names"], kinds, strict=True),
            receiver,
            0,
            arrived.update,
            agreed["packed_buffer_size_bytes"],
            device=cpu,
        )
    return sent, arrived


def test_many_tensors_go_in_few_broadcasts_and_vllm_unpacks_them_whole(apart):
    bucket = {f"norm.{layer}": torch.randn(7) for layer in range(20)} | {"embedding": torch.randn(40, 16).bfloat16()}
    sent, arrived = apart(broadcasts_and_what_arrives, bucket, 1024)
    assert sent == 2
    torch.testing.assert_close(arrived, bucket, rtol=0, atol=0)

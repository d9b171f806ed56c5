"""Both ends of a transport without Ray: the policy in `Ranks`, and an engine in this process."""

import tempfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from functools import partial

import torch
import torch.distributed as dist

from nemo_rl.generation.weight_sync import broadcast, ipc, transfer
from nemo_rl.generation.weight_sync.buckets import StreamSpec
from nemo_rl.nn.process_group import Rendezvous
from tests.support import oracle


class EngineGone(Exception):
    pass


class Recorder:
    """An engine that only keeps the weights that it is given, and fails after so many buckets."""

    keeps_tensors = True

    def __init__(self, buckets=float("inf")):
        self.weights = {}
        self._buckets_left = buckets

    def load_weights(self, bucket):
        self._buckets_left -= 1
        if self._buckets_left < 0:
            raise EngineGone
        self.weights |= bucket


def _send(destination, refits, options, worker):
    is_last_rank = dist.get_rank() == dist.get_world_size() - 1
    if isinstance(destination, list) and not is_last_rank:  # over ipc, the last rank serves the engine
        destination = []
    state = {}
    transfer.join_as_sender(worker, state, StreamSpec(bucket_bytes=2**12), destination)
    with closing(state["endpoint"]):
        return all(transfer.send(worker, state, **options) for _ in range(refits))


def refit(ranks, transport, *engines, **options):
    """Refit each engine in turn, over one connection. Returns whether the policy says that all has gone out."""
    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor(1) as thread:
        if transport == "ipc":
            receiver = ipc.IpcReceiver()
            sent = thread.submit(ranks.apply, partial(_send, [receiver.address], len(engines), options))
            receiver.accept()
        else:
            route = broadcast.Route(Rendezvous(60, f"{folder}/store"), transport, 1)
            sent = thread.submit(ranks.apply, partial(_send, route, len(engines), options))
            receiver = broadcast.LaneReceiver(route, 0)
        with closing(receiver):
            with suppress(EngineGone):
                assert all(transfer.receive(engine, {"endpoint": receiver}, **options) for engine in engines)
            return all(sent.result())


def check_refit(ranks, transport, folder):
    """Two refits in a row each bring exactly the weights of the model in `folder`."""
    engines = Recorder(), Recorder()
    assert refit(ranks, transport, *engines)
    expected = {name: parameter.detach() for name, parameter in oracle.load(folder).named_parameters()}
    for engine in engines:
        torch.testing.assert_close(engine.weights, expected, rtol=0, atol=0, check_device=False)

"""Both ends of a transport without Ray: the policy in `Ranks`, and an engine in this process."""

import tempfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from functools import partial

import torch

from nemo_rl.generation.weight_sync import broadcast, ends, ipc
from nemo_rl.generation.weight_sync.stream import StreamSpec
from nemo_rl.nn.process_group import Rendezvous
from tests.support import oracle


class Gone(Exception):
    pass


class Recorder:
    """An engine that only holds what it is given, and goes away after so many buckets."""

    keeps_tensors = True

    def __init__(self, buckets=float("inf")):
        self.weights, self._left = {}, buckets

    def load_weights(self, bucket):
        self._left -= 1
        if self._left < 0:
            raise Gone
        self.weights |= bucket


def _send(to, times, options, worker):
    if isinstance(to, list):  # the last rank serves the engine
        to = to if torch.distributed.get_rank() == torch.distributed.get_world_size() - 1 else []
    ends.join_as_sender(worker, state := {}, StreamSpec(bucket_bytes=2**12), to)
    with closing(state["end"]):
        return all(ends.send(worker, state, **options) for _ in range(times))


def refit(ranks, transport, *engines, **options):
    """One refit into each, over one connection. Returns whether the policy says that all has gone out."""
    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor(1) as thread:
        end = ipc.IpcReceiver() if transport == "ipc" else None
        to = [end.address] if end else broadcast.Route(Rendezvous(60, f"{folder}/store"), transport, 1)
        sent = thread.submit(ranks.apply, partial(_send, to, len(engines), options))
        if end:
            end.accept()
        with closing(end or broadcast.LaneReceiver(to, 0)) as end:
            with suppress(Gone):
                assert all(ends.receive(engine, {"end": end}, **options) for engine in engines)
            return all(sent.result())


def check_refit(ranks, transport, folder):
    engines = Recorder(), Recorder()
    assert refit(ranks, transport, *engines)
    expected = {name: own.detach() for name, own in oracle.load(folder).named_parameters()}
    for engine in engines:
        torch.testing.assert_close(engine.weights, expected, rtol=0, atol=0, check_device=False)

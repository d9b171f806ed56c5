"""The transports `nccl` and `gloo`: several ranks of each pipeline stage broadcast its buckets to all engines.

A *lane* is a process group of one rank of each stage, and then every engine. Buckets take the lanes in turn, so as many
are under way at once, each through another GPU's network card. They keep the model's order, because vLLM holds a
layer's tensors until it has them all.
"""

import json
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from nemo_rl.base import progress
from nemo_rl.generation.protocol import Engine
from nemo_rl.generation.weight_sync.buckets import BucketStream, Contents, contents_of, pack, size_of, unpack
from nemo_rl.nn.device import local_device
from nemo_rl.nn.process_group import Rendezvous

MOST_LANES = 8  # the network cards of a node
_PLAN = "plan"

type BucketPlan = list[tuple[int, Contents]]  # the buckets of a refit, each with the stage that sends it


@dataclass(frozen=True)
class Route:
    rendezvous: Rendezvous  # which the policy's rank 0 hosts
    backend: str
    engines: int


class _Lanes:
    def __init__(self, route: Route, store: dist.Store, stages: int, rank: int, numbers: range) -> None:
        self._store, self._timeout = store, timedelta(seconds=route.rendezvous.seconds)
        self._device = local_device() if route.backend == "nccl" else torch.device("cpu")
        self._groups: dict[int, Any] = {}
        for number in numbers:
            place = dist.PrefixStore(f"lane {number}", store), rank, stages + route.engines
            kind: Any = dist.ProcessGroupNCCL if route.backend == "nccl" else dist.ProcessGroupGloo
            self._groups[number] = kind(*place, self._timeout)

    def buffer(self, contents: Contents) -> Tensor:
        return torch.empty(size_of(contents), dtype=torch.uint8, device=self._device)

    def broadcast(self, lane: int, buffer: Tensor, stage: int) -> Any:
        options = dist.BroadcastOptions()
        options.rootRank, options.timeout = stage, self._timeout
        return self._groups[lane].broadcast([buffer], options)

    def close(self) -> None:
        """Whoever is waiting for this rank then fails, and does not wait for good."""
        while self._groups:
            self._groups.popitem()[1].abort()


class LaneSender:
    """Every rank of the policy has one, though most have nothing to do."""

    def __init__(self, stream: BucketStream, route: Route) -> None:
        self._stream, stages, rank = stream, stream.listing.stages, stream.rank_in_stage
        self._count, group = min(MOST_LANES, stream.ranks_per_stage), stream.listing.group_size
        self._gathers, self._lanes = rank // group * group < self._count, None
        if rank < self._count:
            self._whole_plan, self._adapter_plan = _plan(stream, with_base=True), _plan(stream, with_base=False)
            store = route.rendezvous.open(is_host=dist.get_rank() == 0)
            if dist.get_rank() == 0:
                plans = self._whole_plan, self._adapter_plan
                store.set(_PLAN, json.dumps([len(stages), self._count, stream.bucket_bytes, *plans]))
            self._lanes = _Lanes(route, store, len(stages), stream.stage, range(rank, rank + 1))

    def send(self, with_base: bool) -> bool:
        """Returns whether all has gone out. If a lane breaks, the gathers go on, to keep the policy's ranks in step."""
        gathered = self._stream.buckets(self._stream.worker.weights(with_base)) if self._gathers else iter(())
        is_whole = self._lanes is None or self._send(self._lanes, gathered, with_base)
        deque(gathered, maxlen=0)
        return is_whole

    def close(self) -> None:
        if self._lanes:
            self._lanes.close()

    def _send(self, lanes: _Lanes, gathered: Iterator[dict[str, Tensor]], with_base: bool) -> bool:
        lane, under_way = self._stream.rank_in_stage, None
        for number, (stage, contents) in enumerate(self._whole_plan if with_base else self._adapter_plan):
            bucket = next(gathered) if stage == self._stream.stage else {}
            if number % self._count == lane:
                pack(bucket, buffer := lanes.buffer(contents))
                if not _arrives(under_way, lanes):
                    return False
                under_way = lanes.broadcast(lane, buffer, stage)
        return _arrives(under_way, lanes)


class LaneReceiver:
    def __init__(self, route: Route, rank: int) -> None:
        store = route.rendezvous.open(is_host=False)
        stages, self._count, self._limit, self._whole_plan, self._adapter_plan = json.loads(store.get(_PLAN))
        self._lanes = _Lanes(route, store, stages, stages + rank, range(self._count))
        self.close = self._lanes.close

    def receive(self, engine: Engine, with_base: bool) -> bool:
        """Load each bucket while the next are under way. Returns whether all have come."""
        under_way: deque[tuple[Any, Tensor, Contents]] = deque()

        def load_down_to(size: int) -> bool:
            while sum(len(buffer) for _, buffer, _ in under_way) > max(size, 0):
                work, buffer, contents = under_way.popleft()
                if not _arrives(work, self._lanes):
                    return False
                engine.load_weights(unpack(buffer, contents))
            return True

        for number, (stage, contents) in enumerate(self._whole_plan if with_base else self._adapter_plan):
            if not load_down_to((self._count + 1) * self._limit - size_of(contents)):
                return False
            buffer = self._lanes.buffer(contents)
            under_way.append((self._lanes.broadcast(number % self._count, buffer, stage), buffer, contents))
        return load_down_to(0)


def _plan(stream: BucketStream, with_base: bool) -> BucketPlan:
    return [
        (stage, contents_of(bucket))
        for stage, listed in enumerate(stream.stages(with_base))
        for bucket in stream.buckets(listed.items())
    ]


def _arrives(work: Any, lanes: _Lanes) -> bool:
    try:
        if work is not None:
            work.wait()
    except RuntimeError:  # a rank at the other end is gone, which the driver will see for itself
        lanes.close()
        return False
    progress.advance()
    return True

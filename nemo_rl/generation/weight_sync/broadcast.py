"""The transports `nccl` and `gloo`: several ranks of each pipeline stage broadcast the stage's buckets to all engines.

A *bucket* is a group of tensors in one buffer, and a *refit* sends all buckets once (see `buckets.py`).

A *lane* is a process group that holds one rank of each pipeline stage, followed by every engine. Buckets take the lanes
round-robin, so several are under way at once, each through another GPU's network card. Engines load them in the
model's order, because vLLM holds a layer's tensors until it has them all.

Both ends know the list of buckets in advance, so a refit sends nothing but the broadcasts. Lanes are separate from the
policy's process group, so that losing an engine leaves the policy able to save.
"""

import json
from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from nemo_rl.base.worker_process import report_progress
from nemo_rl.compat import torch_gloo
from nemo_rl.generation.protocol import Engine
from nemo_rl.generation.weight_sync.buckets import BucketStream, Contents, contents_of, pack, size_of, unpack
from nemo_rl.nn.device import local_device
from nemo_rl.nn.process_group import Rendezvous

MAX_LANES = 8  # the number of network cards in a node
_PLAN_KEY = "plan"  # the key under which the rendezvous store holds the `_Plan`

type BucketList = list[tuple[int, Contents]]  # the buckets of a refit, each with the pipeline stage that sends it


@dataclass(frozen=True)
class Route:
    """What the driver tells both ends, so that they can form the lanes."""

    rendezvous: Rendezvous  # the policy's rank 0 hosts it
    backend: str  # "nccl" or "gloo"
    engines: int  # the number of receiving ranks


@dataclass(frozen=True)
class _Plan:
    """What every refit over these lanes will send. The policy's rank 0 publishes it for the engines."""

    stages: int
    lanes: int
    bucket_bytes: int
    all_buckets: BucketList
    adapter_buckets: BucketList  # for a refit without the base weights

    def buckets(self, with_base: bool) -> BucketList:
        return self.all_buckets if with_base else self.adapter_buckets


class _Lanes:
    """The lanes that this process belongs to: one for a sender, and all for an engine."""

    def __init__(self, route: Route, store: dist.Store, stages: int, rank_in_lane: int, lanes: Iterable[int]) -> None:
        self._store = store  # on rank 0 it is the server, which must stay alive
        self._timeout = timedelta(seconds=route.rendezvous.seconds)
        self._device = local_device() if route.backend == "nccl" else torch.device("cpu")
        torch_gloo.use_one_thread_per_group()
        group_class: Any = dist.ProcessGroupNCCL if route.backend == "nccl" else dist.ProcessGroupGloo
        self._groups: dict[int, Any] = {}
        for lane in lanes:
            lane_store = dist.PrefixStore(f"lane {lane}", store)
            self._groups[lane] = group_class(lane_store, rank_in_lane, stages + route.engines, self._timeout)

    def new_buffer(self, contents: Contents) -> Tensor:
        return torch.empty(size_of(contents), dtype=torch.uint8, device=self._device)

    def start_broadcast(self, lane: int, buffer: Tensor, sending_stage: int) -> Any:
        """Start a broadcast from the lane's rank of `sending_stage`. Returns torch's work handle, for `wait`."""
        options = dist.BroadcastOptions()
        options.rootRank = sending_stage
        options.timeout = self._timeout
        return self._groups[lane].broadcast([buffer], options)

    def wait(self, work: Any) -> bool:
        """Wait for a broadcast, if there is one. If it fails, close the lanes and return False."""
        try:
            if work is not None:
                work.wait()
        except RuntimeError:  # a rank at the other end is gone, which the driver notices by itself
            self.close()
            return False
        report_progress()
        return True

    def close(self) -> None:
        """Abort the process groups, so that ranks that are waiting for this one fail instead of hanging."""
        while self._groups:
            _, group = self._groups.popitem()
            group.abort()


class LaneSender:
    """The sending end, in a policy rank. Every rank has a sender, but only each stage's first few have a lane."""

    def __init__(self, stream: BucketStream, route: Route) -> None:
        self._stream = stream
        self._lane = stream.rank_in_stage
        lane_count = min(MAX_LANES, stream.ranks_per_stage)

        # Ranks gather whole tensors in groups. A rank takes part if any rank of its group has a lane.
        group_size = stream.listing.group_size
        first_rank_of_group = stream.rank_in_stage // group_size * group_size
        self._takes_part_in_gather = first_rank_of_group < lane_count

        self._lanes: _Lanes | None = None
        if self._lane >= lane_count:
            return
        self._plan = _Plan(
            stages=len(stream.listing.stages),
            lanes=lane_count,
            bucket_bytes=stream.bucket_bytes,
            all_buckets=_list_buckets(stream, with_base=True),
            adapter_buckets=_list_buckets(stream, with_base=False),
        )
        is_host = dist.get_rank() == 0
        store = route.rendezvous.open(is_host=is_host)
        if is_host:
            store.set(_PLAN_KEY, json.dumps(vars(self._plan)))
        self._lanes = _Lanes(route, store, self._plan.stages, rank_in_lane=stream.stage, lanes=[self._lane])

    def send(self, with_base: bool) -> bool:
        """Send this rank's part of one refit, and return whether all of it went out."""
        stage_buckets: Iterator[dict[str, Tensor]] = iter(())
        if self._takes_part_in_gather:
            stage_buckets = self._stream.buckets(self._stream.worker.weights(with_base))
        succeeded = self._lanes is None or self._broadcast(self._lanes, stage_buckets, with_base)
        # Finish the gathers even without a lane, or after it broke, so that the policy's ranks stay in step.
        deque(stage_buckets, maxlen=0)
        return succeeded

    def close(self) -> None:
        if self._lanes:
            self._lanes.close()

    def _broadcast(self, lanes: _Lanes, stage_buckets: Iterator[dict[str, Tensor]], with_base: bool) -> bool:
        """Take part in every broadcast of this rank's lane. A bucket is packed while the one before is sent."""
        previous_broadcast = None
        for index, (stage, contents) in enumerate(self._plan.buckets(with_base)):
            # This rank only receives the buckets of other stages, so it has nothing to pack for them.
            bucket = next(stage_buckets) if stage == self._stream.stage else {}
            if index % self._plan.lanes == self._lane:
                buffer = lanes.new_buffer(contents)
                pack(bucket, buffer)
                if not lanes.wait(previous_broadcast):
                    return False
                previous_broadcast = lanes.start_broadcast(self._lane, buffer, stage)
        return lanes.wait(previous_broadcast)


class _IncomingBucket(NamedTuple):
    work: Any
    buffer: Tensor
    contents: Contents


class LaneReceiver:
    """The receiving end, in an engine. `engine_index` counts from 0 among the engines that receive."""

    def __init__(self, route: Route, engine_index: int) -> None:
        store = route.rendezvous.open(is_host=False)
        plan = _Plan(**json.loads(store.get(_PLAN_KEY)))
        self._plan = plan
        self._lanes = _Lanes(
            route, store, plan.stages, rank_in_lane=plan.stages + engine_index, lanes=range(plan.lanes)
        )

    def receive(self, engine: Engine, with_base: bool) -> bool:
        """Load one refit, and return whether all of it came. Later buckets arrive while one is being loaded."""
        incoming: deque[_IncomingBucket] = deque()
        memory_limit = (self._plan.lanes + 1) * self._plan.bucket_bytes  # a bucket in each lane, and one being loaded
        for index, (stage, contents) in enumerate(self._plan.buckets(with_base)):
            if not self._load_oldest(engine, incoming, bytes_to_leave=memory_limit - size_of(contents)):
                return False
            buffer = self._lanes.new_buffer(contents)
            work = self._lanes.start_broadcast(index % self._plan.lanes, buffer, stage)
            incoming.append(_IncomingBucket(work, buffer, contents))
        return self._load_oldest(engine, incoming, bytes_to_leave=0)

    def close(self) -> None:
        self._lanes.close()

    def _load_oldest(self, engine: Engine, incoming: deque[_IncomingBucket], bytes_to_leave: int) -> bool:
        """Load buckets in order, until those left take at most `bytes_to_leave`. Returns False if a lane broke."""
        while sum(len(bucket.buffer) for bucket in incoming) > max(bytes_to_leave, 0):
            oldest = incoming.popleft()
            if not self._lanes.wait(oldest.work):
                return False
            engine.load_weights(unpack(oldest.buffer, oldest.contents))
        return True


def _list_buckets(stream: BucketStream, with_base: bool) -> BucketList:
    """Work out a refit's buckets from tensors on the meta device."""
    bucket_list = []
    for stage, stage_tensors in enumerate(stream.stages(with_base)):
        for bucket in stream.buckets(stage_tensors.items()):
            bucket_list.append((stage, contents_of(bucket)))
    return bucket_list

"""Plain worker objects as a group of Ray actors. Every wait for them has a deadline, from their last progress."""

import pickle
import threading
import time
from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, cast

import ray
from ray.exceptions import RayError, RayTaskError
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from nemo_rl.errors import OutOfMemory, UserError, WorkerLost, first_line, is_out_of_memory
from nemo_rl.nn.process_group import Rendezvous
from nemo_rl.runtime.config import ClusterConfig
from nemo_rl.runtime.ray import host, stragglers
from nemo_rl.runtime.ray.cluster import Node

POLL_SECONDS = 0.25  # how long one rank's failure may go unseen while others work

_as_actor = cast(Any, ray.remote)(num_cpus=0, concurrency_groups={host.SIDE_THREAD: 1, host.BACKGROUND_THREAD: 1})
_ACTORS = {kind.__name__.lower(): _as_actor(kind) for kind in (host.Policy, host.Teacher, host.Generator)}


@dataclass(frozen=True)
class Placement:
    """Where one rank runs."""

    node: Node
    environment: dict[str, str]


@dataclass(frozen=True)
class Role:
    name: str
    make: Callable[[], object]
    world_size: int  # so many ranks in a row form a process group, and are lost together
    memory_advice: str


class ActorGroup:
    """Implements `WorkerGroup`."""

    def __init__(self, role: Role, placements: Sequence[Placement], config: ClusterConfig, scratch: str | None) -> None:
        """Ranks meet through a file in `scratch`, or without one over TCP."""
        self.role, self.placements, self._config, self._scratch = role, placements, config, scratch
        self._actors: list[Any] = [self._new_actor(placement) for placement in placements]
        self._out_of_step = False  # whether a rank has failed, so that others may be waiting for it
        self._closed, self._aside = False, threading.Lock()
        self.ranks_by_node: dict[int, list[int]] = {}
        for rank, placement in enumerate(placements):
            self.ranks_by_node.setdefault(placement.node.index, []).append(rank)

    @property
    def size(self) -> int:
        return len(self.placements)

    def peers_of(self, rank: int) -> range:
        """The ranks of its process group."""
        return range(first := rank - rank % self.role.world_size, first + self.role.world_size)

    def build(self, ranks: Collection[int] | None = None) -> dict[int, Any]:
        """Start to build all workers, or those of some whole process groups. Give the result to `await_built`."""
        building, factory = {}, pickle.dumps(self.role.make)
        for first in sorted(range(self.size) if ranks is None else ranks)[:: self.role.world_size]:
            rendezvous = self.rendezvous(first).as_environment()
            for rank in self.peers_of(first):
                place = {"RANK": str(rank - first), "WORLD_SIZE": str(self.role.world_size)}
                building[rank] = self._actors[rank].build.remote(rendezvous | place, factory)
        return building

    def await_built(self, building: Mapping[int, Any]) -> None:
        self.gather(building, "start")

    def rendezvous(self, rank: int) -> Rendezvous:
        """A new place to meet, which that rank hosts. It holds any port from now on, so that nobody else takes it."""
        seconds = self._config.collective_timeout_seconds
        if self._scratch:
            return Rendezvous(seconds, f"{self._scratch}/{self.role.name}-{rank}-{time.monotonic_ns()}")
        [port] = self.gather({rank: self._actors[rank].hold_port.remote()}, "start")
        return Rendezvous(seconds, address=self.placements[rank].node.address, port=port)

    def replace(self, ranks: Collection[int]) -> None:
        """Start these whole process groups again. The others go on."""
        if self._closed:  # the run has ended while another thread was waiting for a worker
            raise RuntimeError(f"the {self.role.name} is closed")
        for rank in ranks:
            ray.kill(self._actors[rank])
            self._actors[rank] = self._new_actor(self.placements[rank])
        self._out_of_step = False
        self.await_built(self.build(ranks))

    def nodes_are_alive(self) -> bool:
        return {placement.node.id for placement in self.placements} <= {
            node["NodeID"] for node in ray.nodes() if node["Alive"]
        }

    def close(self) -> None:
        self._closed = True
        for actor in self._actors:
            ray.kill(actor)
        with self._aside:  # that wait now fails, and must before Ray ends
            pass

    def call(self, method: str, *args: Any) -> list[Any]:
        if self._out_of_step:
            raise RuntimeError(f"the {self.role.name}'s ranks may be waiting for one that has failed")
        return self.call_ranks(range(self.size), method, *args)

    def scatter(self, method: str, shares: Sequence[Any], *args: Any) -> list[Any]:
        """A share that several ranks get is stored once."""
        uses, distinct = Counter(map(id, shares)), {id(share): share for share in shares}
        given = {key: ray.put(share) if uses[key] > 1 else share for key, share in distinct.items()}
        calls = [own.call.remote(method, given[id(s)], *args) for own, s in zip(self._actors, shares, strict=True)]
        return self.gather(dict(enumerate(calls)), method)

    def call_aside(self, method: str) -> list[Any]:
        with self._aside:
            if self._closed:
                raise RuntimeError(f"the {self.role.name} is closed")
            return self.gather({rank: own.call_aside.remote(method) for rank, own in enumerate(self._actors)}, method)

    def call_ranks(self, ranks: Sequence[int], method: str, *args: Any) -> list[Any]:
        return self.gather({rank: self._actors[rank].call.remote(method, *args) for rank in ranks}, method)

    def submit(self, rank: int, function: Callable[..., Any], *args: Any) -> Any:
        """Start `function(worker, state, *args)` in one actor. `state` is a dict that the actor keeps."""
        return self._actors[rank].apply.remote(function, *args)

    def gather(self, calls: Mapping[int, Any], what: str) -> list[Any]:
        """The results of these ranks' calls."""
        return gather_together({self: calls}, what)[0]

    def _new_actor(self, placement: Placement) -> Any:
        strategy = PlacementGroupSchedulingStrategy(placement.node.reservation, placement.node.index)
        return _ACTORS[self.role.name].options(scheduling_strategy=strategy).remote(placement.environment)

    def _get(self, call: Any, rank: int, what: str) -> Any:
        try:
            return ray.get(call)
        except RayTaskError as error:
            self._out_of_step |= self.role.world_size > 1
            if isinstance(error.cause, RayError):  # an argument was lost with the actor that made it
                raise self._death(rank, what, error.cause) from error
            _living([(self, own) for own in self.peers_of(rank)], what)  # a dead rank's peer may be the first to fail
            if is_out_of_memory(error.cause):
                raise OutOfMemory(self._out_of_memory(rank, what, error.cause)) from error
            if isinstance(error.cause, UserError):
                raise error.cause from None
            error.add_note(f"{self._name(rank)} failed in {what}: {first_line(error.cause)}")
            raise
        except RayError as error:
            raise self._death(rank, what, error) from error

    def _death(self, rank: int, what: str, error: RayError) -> UserError:
        if isinstance(error, ray.exceptions.OutOfMemoryError):  # Ray's monitor ended it, and would again
            return UserError(self._out_of_memory(rank, what, error))
        message = f"{self._name(rank)} died in {what}. If the node ran out of memory: {self.role.memory_advice}"
        return WorkerLost(message, self.role.name, rank)

    def _out_of_memory(self, rank: int, what: str, error: BaseException) -> str:
        return f"{self._name(rank)} ran out of memory in {what} ({first_line(error):.160}). {self.role.memory_advice}"

    def _name(self, rank: int) -> str:
        node = self.placements[rank].node
        return f"{self.role.name.capitalize()} rank {rank} on node {node.index} ({node.address})"


type _Rank = tuple[ActorGroup, int]


def gather_together(calls: Mapping[ActorGroup, Mapping[int, Any]], what: str) -> list[list[Any]]:
    """The results of each group's calls. The first failure ends the wait: the others may wait for that rank."""
    pending = {call: (group, rank) for group, own in calls.items() for rank, call in own.items()}
    key = "start_timeout_seconds" if what == "start" else "call_timeout_seconds"
    results, limit, last_progress = {}, getattr(next(iter(calls))._config, key), time.monotonic()
    while pending:
        for call in ray.wait(list(pending), num_returns=len(pending), timeout=POLL_SECONDS)[0]:
            group, rank = pending.pop(call)
            results[call], last_progress = group._get(call, rank, what), time.monotonic()
        if time.monotonic() - last_progress > limit:
            late = _living(list(pending.values()), what)
            idle = min((own.idle_seconds for own in late.values() if own), default=limit)
            if idle >= limit:
                (group, rank), finding = stragglers.find(late)
                group._out_of_step = True
                message = f"{group._name(rank)} stalled in {what}: after cluster.{key}={limit:g}, {finding}."
                raise WorkerLost(message, group.role.name, rank)
            last_progress = time.monotonic() - idle
    return [[results[call] for call in own.values()] for own in calls.values()]


def _living(ranks: Sequence[_Rank], what: str) -> dict[_Rank, Any]:
    """Where each of these ranks is. Raises if one has died."""
    answers = stragglers.ask_whereabouts({(group, rank): group._actors[rank] for group, rank in ranks})
    for (group, rank), answer in answers.items():
        if isinstance(answer, RayError):
            raise group._death(rank, what, answer) from answer
    return answers

"""Plain worker objects as a group of Ray actors. Every wait for them has a deadline."""

import pickle
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, cast

import ray
from ray.exceptions import RayError, RayTaskError
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from nemo_rl.distributed import host, stragglers
from nemo_rl.distributed.cluster import Node
from nemo_rl.distributed.config import LONGEST_WAIT, ClusterConfig
from nemo_rl.errors import OutOfMemory, UserError, WorkerLost, first_line, is_out_of_memory
from nemo_rl.nn.process_group import RENDEZVOUS_FILE

_as_actor = cast(Any, ray.remote)(num_cpus=0, concurrency_groups={host.SIDE_THREAD: 1})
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
        self._closed = False

    @property
    def size(self) -> int:
        return len(self.placements)

    def peers_of(self, rank: int) -> range:
        """The ranks of its process group."""
        return range(first := rank - rank % self.role.world_size, first + self.role.world_size)

    def build(self) -> dict[int, Any]:
        """Start to build the workers. Give the result to `await_built`."""
        building, factory = {}, pickle.dumps(self.role.make)
        for first in range(0, self.size, self.role.world_size):
            if self._scratch:
                rendezvous = {RENDEZVOUS_FILE: f"{self._scratch}/{self.role.name}-{first}-{time.monotonic_ns()}"}
            else:
                rendezvous = {
                    "MASTER_ADDR": self.placements[first].node.address,
                    "MASTER_PORT": str(self.hold_port(first)),
                }
            for rank in self.peers_of(first):
                place = {"RANK": str(rank - first), "WORLD_SIZE": str(self.role.world_size)}
                building[rank] = self._actors[rank].build.remote(rendezvous | place, factory)
        return building

    def await_built(self, building: Mapping[int, Any]) -> None:
        self.gather(building, "start")

    def replace(self) -> None:
        if self._closed:  # the run has ended while another thread was waiting for a worker
            raise RuntimeError(f"the {self.role.name} is closed")
        self.close()
        self._out_of_step = self._closed = False
        self._actors = [self._new_actor(placement) for placement in self.placements]
        self.await_built(self.build())

    def nodes_are_alive(self) -> bool:
        return {placement.node.id for placement in self.placements} <= {
            node["NodeID"] for node in ray.nodes() if node["Alive"]
        }

    def close(self) -> None:
        self._closed = True
        for actor in self._actors:
            ray.kill(actor)

    def hold_port(self, rank: int) -> int:
        """A port on which that rank listens from now on, so that nobody else can take it."""
        return self.gather({rank: self._actors[rank].hold_port.remote()}, "start")[0]

    def call(self, method: str, *args: Any) -> list[Any]:
        if self._out_of_step:
            raise RuntimeError(f"the {self.role.name}'s ranks may be waiting for one that has failed")
        return self.call_ranks(range(self.size), method, *args)

    def scatter(self, method: str, shares: Sequence[Any], *args: Any) -> list[Any]:
        calls = [actor.call.remote(method, share, *args) for actor, share in zip(self._actors, shares, strict=True)]
        return self.gather(dict(enumerate(calls)), method)

    def call_ranks(self, ranks: Sequence[int], method: str, *args: Any) -> list[Any]:
        return self.gather({rank: self._actors[rank].call.remote(method, *args) for rank in ranks}, method)

    def submit(self, rank: int, function: Callable[..., Any], *args: Any, num_returns: int = 1) -> Any:
        """Start `function(worker, state, *args)` in one actor. `state` is a dict that the actor keeps."""
        return self._actors[rank].apply.options(num_returns=num_returns).remote(function, *args)

    def gather(self, calls: Mapping[int, Any], what: str) -> list[Any]:
        """The results of these ranks' calls. The first failure ends the wait: the others may wait for that rank."""
        results, pending = {}, {call: rank for rank, call in calls.items()}
        deadline = time.monotonic() + getattr(self._config, _timeout_key(what))
        while pending:
            ready = self._wait(pending, what, deadline)
            rank = pending.pop(ready)
            results[rank] = self._get(ready, rank, what)
        return [results[rank] for rank in calls]

    def answers_first(self, own: Any, others: Sequence[Any], seconds: float) -> bool:
        """Whether this group's call ends before any of the others, and within so long."""
        return ray.wait([own, *others], timeout=seconds)[0] == [own]

    def _new_actor(self, placement: Placement) -> Any:
        strategy = PlacementGroupSchedulingStrategy(placement.node.reservation, placement.node.index)
        return _ACTORS[self.role.name].options(scheduling_strategy=strategy).remote(placement.environment)

    def _wait(self, pending: Mapping[Any, int], what: str, deadline: float) -> Any:
        ready, _ = ray.wait(list(pending), timeout=min(max(0, deadline - time.monotonic()), LONGEST_WAIT))
        if ready:
            return ready[0]
        self._out_of_step = True
        late = sorted(pending.values())
        rank, finding = stragglers.find(self._living(late, what), late)
        limit = f"cluster.{_timeout_key(what)}={getattr(self._config, _timeout_key(what)):g}"
        raise WorkerLost(f"{self._name(rank)} stalled in {what}: after {limit}, {finding}.", self.role.name, rank)

    def _get(self, call: Any, rank: int, what: str) -> Any:
        try:
            return ray.get(call)
        except RayTaskError as error:
            self._out_of_step |= self.role.world_size > 1
            if isinstance(error.cause, RayError):  # an argument was lost with the actor that made it
                raise self._death(rank, what, error.cause) from error
            self._living(self.peers_of(rank), what)  # a broken connection to a dead rank may be reported first
            if is_out_of_memory(error.cause):
                raise OutOfMemory(self._out_of_memory(rank, what, error.cause)) from error
            if isinstance(error.cause, UserError):
                raise error.cause from None
            error.add_note(f"{self._name(rank)} failed in {what}: {first_line(error.cause)}")
            raise
        except RayError as error:
            raise self._death(rank, what, error) from error

    def _living(self, ranks: Sequence[int], what: str) -> dict[int, Any]:
        """Where each of these ranks is. Raises if one has died."""
        answers = stragglers.ask_whereabouts({rank: self._actors[rank] for rank in ranks})
        for rank, answer in answers.items():
            if isinstance(answer, RayError):
                raise self._death(rank, what, answer) from answer
        return answers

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


def _timeout_key(what: str) -> str:
    return "start_timeout_seconds" if what == "start" else "call_timeout_seconds"

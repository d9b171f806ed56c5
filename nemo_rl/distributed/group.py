"""Plain worker objects as a group of Ray actors. Every wait for them has a deadline."""

import pickle
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, cast

import ray
from ray.exceptions import RayError, RayTaskError
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from nemo_rl.distributed import blame, host
from nemo_rl.distributed.cluster import Node
from nemo_rl.distributed.config import LONGEST_WAIT, ClusterConfig
from nemo_rl.errors import OutOfMemory, UserError, WorkerLost, first_line, is_out_of_memory
from nemo_rl.nn.process_group import RENDEZVOUS_FILE

_as_actor = cast(Any, ray.remote)(num_cpus=0, concurrency_groups={host.SIDE_THREAD: 1})
_ACTORS = {"policy": _as_actor(host.Policy), "generator": _as_actor(host.Generator)}


@dataclass(frozen=True)
class Seat:
    """Where one rank runs."""

    node: Node
    environment: dict[str, str]


@dataclass(frozen=True)
class Role:
    name: str
    make: Callable[[], object]
    team_size: int  # so many ranks in a row form a process group, and are lost together
    memory_advice: str


class ActorGroup:
    """Implements `WorkerGroup`."""

    def __init__(self, role: Role, seats: Sequence[Seat], config: ClusterConfig, scratch: str | None) -> None:
        """Ranks meet through a file in `scratch`, or without one over TCP."""
        self.role, self.seats, self._config, self._scratch = role, seats, config, scratch
        self._actors: list[Any] = [self._new_actor(seat) for seat in seats]
        self._out_of_step = False  # whether a rank has failed, so that others may be waiting for it

    @property
    def size(self) -> int:
        return len(self.seats)

    def team_of(self, rank: int) -> range:
        return range(first := rank - rank % self.role.team_size, first + self.role.team_size)

    def build(self) -> dict[int, Any]:
        """Start to build the workers. Give the result to `await_built`."""
        building, factory = {}, pickle.dumps(self.role.make)
        for first in range(0, self.size, self.role.team_size):
            if self._scratch:
                meeting = {RENDEZVOUS_FILE: f"{self._scratch}/{self.role.name}-{first}-{time.monotonic_ns()}"}
            else:
                meeting = {"MASTER_ADDR": self.seats[first].node.address, "MASTER_PORT": str(self.hold_port(first))}
            for rank in self.team_of(first):
                place = {"RANK": str(rank - first), "WORLD_SIZE": str(self.role.team_size)}
                building[rank] = self._actors[rank].build.remote(meeting | place, factory)
        return building

    def await_built(self, building: Mapping[int, Any]) -> None:
        self.gather(building, "start")

    def replace(self) -> None:
        self.close()
        self._out_of_step = False
        self._actors = [self._new_actor(seat) for seat in self.seats]
        self.await_built(self.build())

    def nodes_are_alive(self) -> bool:
        return {seat.node.id for seat in self.seats} <= {node["NodeID"] for node in ray.nodes() if node["Alive"]}

    def close(self) -> None:
        for actor in self._actors:
            ray.kill(actor)

    def hold_port(self, rank: int) -> int:
        """A port on which that rank listens from now on, so that nobody else can take it."""
        return self.gather({rank: self._actors[rank].hold_port.remote()}, "start")[0]

    def call(self, method: str, *args: Any) -> list[Any]:
        if self._out_of_step:
            raise RuntimeError(f"the {self.role.name}'s ranks may be waiting for one that has failed")
        return self.gather({rank: actor.call.remote(method, *args) for rank, actor in enumerate(self._actors)}, method)

    def scatter(self, method: str, shares: Sequence[Any], *args: Any) -> list[Any]:
        calls = [actor.call.remote(method, share, *args) for actor, share in zip(self._actors, shares, strict=True)]
        return self.gather(dict(enumerate(calls)), method)

    def stream(self, method: str, shares: Sequence[Any], *args: Any) -> Iterator[tuple[int, Any]]:
        """The loss of a team is raised once the others have finished."""
        streams = {self._actors[rank].stream.remote(method, share, *args): rank for rank, share in enumerate(shares)}
        first_loss, deadline = None, time.monotonic() + self._config.call_timeout_seconds
        while streams:
            try:
                ready = self._wait(streams, method, deadline)
                if (item := next(ready, None)) is None:
                    del streams[ready]
                else:
                    yield streams[ready], self._get(item, streams[ready], method)
            except WorkerLost as lost:
                first_loss = first_loss or lost
                streams = {stream: rank for stream, rank in streams.items() if rank not in self.team_of(lost.rank)}
        if first_loss:
            raise first_loss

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

    def _new_actor(self, seat: Seat) -> Any:
        strategy = PlacementGroupSchedulingStrategy(seat.node.reservation, seat.node.index)
        return _ACTORS[self.role.name].options(scheduling_strategy=strategy).remote(seat.environment)

    def _wait(self, pending: Mapping[Any, int], what: str, deadline: float) -> Any:
        ready, _ = ray.wait(list(pending), timeout=min(max(0, deadline - time.monotonic()), LONGEST_WAIT))
        if ready:
            return ready[0]
        self._out_of_step = True
        late = sorted(pending.values())
        rank, finding = blame.straggler(self._living(late, what), late)
        limit = f"cluster.{_timeout_key(what)}={getattr(self._config, _timeout_key(what)):g}"
        raise WorkerLost(f"{self._name(rank)} stalled in {what}: after {limit}, {finding}.", self.role.name, rank)

    def _get(self, call: Any, rank: int, what: str) -> Any:
        try:
            return ray.get(call)
        except RayTaskError as error:
            self._out_of_step |= self.role.team_size > 1
            if isinstance(error.cause, RayError):  # an argument was lost with the actor that made it
                raise self._death(rank, what, error.cause) from error
            self._living(self.team_of(rank), what)  # a broken connection to a dead rank may be reported first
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
        answers = blame.question({rank: self._actors[rank] for rank in ranks})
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
        node = self.seats[rank].node
        return f"{self.role.name.capitalize()} rank {rank} on node {node.index} ({node.address})"


def _timeout_key(what: str) -> str:
    return "start_timeout_seconds" if what == "start" else "call_timeout_seconds"

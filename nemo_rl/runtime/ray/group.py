"""The driver's handle on a group of Ray actors, each of which holds one worker.

Ranks wait for each other in collectives, so one rank's fault shows as a hang or an error on the others. This module
therefore gives every wait a deadline, counted from the workers' last progress, and finds the rank that failed first.
"""

import pickle
import re
import threading
import time
import uuid
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import cache
from typing import Any, NamedTuple, cast

import ray
from ray.exceptions import RayError, RayTaskError
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from nemo_rl.compat.torch_out_of_memory import is_out_of_memory
from nemo_rl.errors import OutOfMemory, UserError, WorkerLost, first_line
from nemo_rl.nn.process_group import Rendezvous
from nemo_rl.runtime.config import ClusterConfig
from nemo_rl.runtime.ray.actor import BACKGROUND_THREAD, STATUS_THREAD, RankStatus, WorkerActor
from nemo_rl.runtime.ray.placement import Placement

POLL_SECONDS = 0.25  # how long one rank's failure may go unseen while the others work
ANSWER_SECONDS = 5.0  # how long an actor has to report its status

type Calls = Mapping[int, Any]  # for each rank, Ray's reference to the result of a call that is under way


@dataclass(frozen=True)
class Role:
    """What a group's workers are, and how to build one."""

    name: str  # for `WorkerLost.role`: a model's name, or "generator"
    display_name: str  # for messages and process names
    make: Callable[[], object]
    world_size: int  # this many consecutive ranks form a process group, and are replaced together
    memory_advice: str


class ActorGroup:
    """Implements `WorkerGroup`, and adds what weight sync needs: calls that overlap, and replacing lost workers.

    Several methods take an `action`, which names the call in messages. The action "start" has the deadline
    `cluster.start_timeout_seconds`, and all others have `cluster.call_timeout_seconds`.
    """

    def __init__(
        self,
        role: Role,
        placements: Sequence[Placement],
        config: ClusterConfig,
        rendezvous_folder: str | None,
        actors: list[Any] | None = None,
    ) -> None:
        """Launch the actors, or take over `actors` that `launch_actors` has launched for these placements.

        Their ranks meet through a file in `rendezvous_folder`, or over TCP if it is None.
        """
        self.role = role
        self.placements = placements
        self._config = config
        self._rendezvous_folder = rendezvous_folder
        self._actors = actors or launch_actors(role.display_name, placements)
        self._builds: Calls = {}
        self._out_of_step = False  # whether a rank has failed, so that the others may be stuck in a collective
        self._is_closed = False
        self._waiting_threads = 0
        self._wait_ended = threading.Condition()

    @property
    def size(self) -> int:
        return len(self.placements)

    def peers_of(self, rank: int) -> range:
        """The ranks in the same process group as `rank`, including itself."""
        first = rank - rank % self.role.world_size
        return range(first, first + self.role.world_size)

    def ranks_on(self, node_index: int) -> list[int]:
        """The ranks that run on one of the reserved nodes."""
        return [rank for rank, placement in enumerate(self.placements) if placement.node.index == node_index]

    def nodes_are_alive(self) -> bool:
        """Whether Ray still has every node that this group was placed on."""
        self._check_open()
        living_nodes = {node["NodeID"] for node in ray.nodes() if node["Alive"]}
        return all(placement.node.id in living_nodes for placement in self.placements)

    # Building and closing

    def build(self) -> None:
        with self._closing_on_error():
            self._builds = self._start_builds(range(self.size))

    def wait_until_built(self) -> None:
        with self._closing_on_error():
            self.gather(self._builds, "start")
        self._builds = {}

    def replace(self, ranks: Collection[int]) -> None:
        """Kill these ranks, which must be whole process groups, and build them anew. The other ranks go on."""
        self._check_open()  # the run may have ended while another thread was waiting for a worker
        for rank in ranks:
            ray.kill(self._actors[rank])
            [self._actors[rank]] = launch_actors(self.role.display_name, [self.placements[rank]])
        self._out_of_step = False
        self.gather(self._start_builds(ranks), "start")

    def rendezvous(self, rank: int) -> Rendezvous:
        """A new meeting place for a process group, hosted by `rank`. Over TCP, the rank reserves a port for it now."""
        seconds = self._config.collective_timeout_seconds
        if self._rendezvous_folder:
            return Rendezvous(seconds, f"{self._rendezvous_folder}/{uuid.uuid4().hex}")
        [port] = self.gather({rank: self._actor(rank).hold_port.remote()}, "start")
        return Rendezvous(seconds, address=self.placements[rank].node.address, port=port)

    def close(self) -> None:
        if self._is_closed:
            return
        self._is_closed = True
        for actor in self._actors:
            ray.kill(actor)
        # Other threads that wait for these actors now get errors. Let them finish before Ray shuts down.
        with self._wait_ended:
            self._wait_ended.wait_for(lambda: self._waiting_threads == 0)

    # Calls that wait for their results

    def call(self, method: str, *args: Any) -> list[Any]:
        if self._out_of_step:
            raise RuntimeError(f"the {self.role.display_name}'s ranks may be waiting for one that has failed")
        return self.call_ranks(range(self.size), method, *args)

    def call_ranks(self, ranks: Sequence[int], method: str, *args: Any) -> list[Any]:
        calls = {rank: self._actor(rank).call.remote(method, *args) for rank in ranks}
        return self.gather(calls, method)

    def scatter(self, method: str, shares: Sequence[Any], *args: Any) -> list[Any]:
        self._check_open()
        # A share that goes to several ranks is put into Ray's object store once.
        uses = Counter(id(share) for share in shares)
        distinct_shares = {id(share): share for share in shares}
        stored = {key: ray.put(share) for key, share in distinct_shares.items() if uses[key] > 1}
        calls = {}
        for rank, share in zip(range(self.size), shares, strict=True):
            calls[rank] = self._actor(rank).call.remote(method, stored.get(id(share), share), *args)
        return self.gather(calls, method)

    def call_aside(self, method: str, *args: Any) -> list[Any]:
        with self._waiting():
            calls = {rank: self._actor(rank).call_aside.remote(method, *args) for rank in range(self.size)}
            return self.gather(calls, method)

    def apply(self, function: Callable[..., Any], *args: Any, action: str | None = None) -> list[Any]:
        calls = {rank: self._actor(rank).apply.remote(function, *args) for rank in range(self.size)}
        return self.gather(calls, action or getattr(function, "__name__", "a call"))

    # Calls that overlap

    def submit(self, rank: int, function: Callable[..., Any], *args: Any) -> Any:
        """Start `function(worker, state, *args)` in one actor, and return a reference for `gather`.

        `state` is a dict that the actor keeps between calls.
        """
        return self._actor(rank).apply_with_state.remote(function, *args)

    def gather(self, calls: Calls, action: str) -> list[Any]:
        """Wait for calls of this group's ranks, and return their results in the order of `calls`."""
        return self.gather_together({self: calls}, action)[0]

    def gather_together(self, calls_by_group: Mapping["ActorGroup", Calls], action: str) -> list[list[Any]]:
        """Wait for the calls of several groups that depend on each other, and return each group's results.

        The first failure ends the wait, because the other ranks may wait forever for the rank that failed.
        """
        timeout_key = "start_timeout_seconds" if action == "start" else "call_timeout_seconds"
        timeout = getattr(self._config, timeout_key)
        pending = {}
        for group, calls in calls_by_group.items():
            pending.update({call: _Rank(group, rank) for rank, call in calls.items()})

        results = {}
        last_progress = time.monotonic()
        with ExitStack() as stack:
            for group in calls_by_group:
                stack.enter_context(group._waiting())
            while pending:
                finished, _ = ray.wait(list(pending), num_returns=len(pending), timeout=POLL_SECONDS)
                for group in calls_by_group:
                    group._check_open()
                for call in finished:
                    group, rank = pending.pop(call)
                    results[call] = group._result(call, rank, action)
                    last_progress = time.monotonic()
                if time.monotonic() - last_progress > timeout:
                    idle_seconds = _raise_if_stalled(pending.values(), action, timeout_key, timeout)
                    last_progress = time.monotonic() - idle_seconds
        return [[results[call] for call in calls.values()] for calls in calls_by_group.values()]

    def _actor(self, rank: int) -> Any:
        self._check_open()
        return self._actors[rank]

    def _check_open(self) -> None:
        if self._is_closed:
            raise RuntimeError(f"the {self.role.display_name} is closed")

    def _start_builds(self, ranks: Collection[int]) -> Calls:
        """Start to build the workers of whole process groups, each of which gets a new rendezvous."""
        world_size = self.role.world_size
        pickled_factory = pickle.dumps(self.role.make)
        builds = {}
        for first_rank in sorted(ranks)[::world_size]:
            rendezvous = self.rendezvous(first_rank).as_environment()
            for rank in self.peers_of(first_rank):
                environment = rendezvous | {"RANK": str(rank - first_rank), "WORLD_SIZE": str(world_size)}
                builds[rank] = self._actor(rank).build.remote(environment, pickled_factory)
        return builds

    @contextmanager
    def _closing_on_error(self) -> Iterator[None]:
        """Close the group if the block raises. Otherwise the other ranks would hold GPUs, waiting for a failed rank."""
        try:
            yield
        except Exception:
            self.close()
            raise

    @contextmanager
    def _waiting(self) -> Iterator[None]:
        """Count this thread as waiting for the actors, so that `close` waits for it."""
        with self._wait_ended:
            self._check_open()
            self._waiting_threads += 1
        try:
            yield
        finally:
            with self._wait_ended:
                self._waiting_threads -= 1
                self._wait_ended.notify_all()

    def _result(self, call: Any, rank: int, action: str) -> Any:
        """The result of a finished call. If the call failed, raises an error that names the rank."""
        try:
            return ray.get(call)
        except RayTaskError as error:  # the worker raised
            if self.role.world_size > 1:
                self._out_of_step = True
            if isinstance(error.cause, RayError):  # an argument was lost with the actor that made it
                raise self._death_error(rank, action, error.cause) from error
            # If a peer has died, this error is only its consequence, and `_ask_status` raises that death instead.
            _ask_status([_Rank(self, peer) for peer in self.peers_of(rank)], action)
            if is_out_of_memory(error.cause):
                raise OutOfMemory(self._out_of_memory_message(rank, action, error.cause)) from error
            if isinstance(error.cause, UserError):
                raise error.cause from None
            error.add_note(f"{self._describe(rank)} failed in {action}: {first_line(error.cause)}")
            raise
        except RayError as error:  # the actor's process is gone
            raise self._death_error(rank, action, error) from error

    def _death_error(self, rank: int, action: str, error: RayError) -> UserError:
        """Return the error to raise for a rank whose process is gone."""
        if isinstance(error, ray.exceptions.OutOfMemoryError):
            # Ray's memory monitor killed the worker, and would kill a new one too. So this is no `WorkerLost`.
            return UserError(self._out_of_memory_message(rank, action, error))
        message = f"{self._describe(rank)} died in {action}. If the node ran out of memory: {self.role.memory_advice}"
        return WorkerLost(message, self.role.name, rank)

    def _out_of_memory_message(self, rank: int, action: str, error: BaseException) -> str:
        cause = f"{first_line(error):.160}"
        return f"{self._describe(rank)} ran out of memory in {action} ({cause}). {self.role.memory_advice}"

    def _describe(self, rank: int) -> str:
        node = self.placements[rank].node
        name = self.role.display_name
        return f"{name[:1].upper()}{name[1:]} rank {rank} on node {node.index} ({node.address})"


def launch_actors(display_name: str, placements: Sequence[Placement]) -> list[Any]:
    """Launch an actor without a worker for each placement. This does not wait for their processes."""
    actors = []
    for placement in placements:
        strategy = PlacementGroupSchedulingStrategy(placement.node.reservation, placement.node.index)
        actors.append(_actor_class(display_name).options(scheduling_strategy=strategy).remote(placement.environment))
    return actors


@cache
def _actor_class(display_name: str) -> Any:
    """A subclass of `WorkerActor` for one name. Ray names a process, and each line that it logs, after the class."""
    words = re.findall(r"[A-Za-z0-9]+", display_name)
    class_name = "".join(word.capitalize() for word in words) or "Model"
    as_actor = cast(Any, ray.remote)(num_cpus=0, concurrency_groups={STATUS_THREAD: 1, BACKGROUND_THREAD: 1})
    return as_actor(type(class_name, (WorkerActor,), {"__module__": WorkerActor.__module__}))


class _Rank(NamedTuple):
    group: ActorGroup
    rank: int


def _ask_status(ranks: Iterable[_Rank], action: str) -> dict[_Rank, RankStatus | None]:
    """The status of each rank, or None if it does not answer in time. Raises if a rank has died."""
    questions = {asked: asked.group._actors[asked.rank].status.remote() for asked in ranks}
    answered, _ = ray.wait(list(questions.values()), num_returns=len(questions), timeout=ANSWER_SECONDS)
    answered_questions = set(answered)
    statuses = {}
    for asked, question in questions.items():
        try:
            statuses[asked] = ray.get(question) if question in answered_questions else None
        except RayError as error:
            raise asked.group._death_error(asked.rank, action, error) from error
    return statuses


def _raise_if_stalled(late_ranks: Iterable[_Rank], action: str, timeout_key: str, timeout: float) -> float:
    """Return the seconds since any late rank last made progress. Raises `WorkerLost` if they reach `timeout`."""
    statuses = _ask_status(late_ranks, action)
    idle_seconds = min((status.idle_seconds for status in statuses.values() if status), default=timeout)
    if idle_seconds < timeout:
        return idle_seconds
    (group, rank), finding = _find_straggler(statuses)
    group._out_of_step = True
    message = f"{group._describe(rank)} stalled in {action}: after cluster.{timeout_key}={timeout:g}, {finding}."
    raise WorkerLost(message, group.role.name, rank)


def _find_straggler(statuses: Mapping[_Rank, RankStatus | None]) -> tuple[_Rank, str]:
    """The late rank that the others are most likely waiting for, and a clause that says what it is doing."""
    answers = {}
    for rank, status in statuses.items():
        if status is None:
            return rank, "its process does not answer"
        answers[rank] = status
    ranks_at_location = Counter(status.location for status in answers.values())

    def blame_order(rank: _Rank) -> tuple[bool, int, bool]:
        """A sort key that is lowest for the likeliest culprit.

        That rank waits for no weight transfer, shares its line of code with few other ranks, and is in no collective.
        """
        status = answers[rank]
        packages = status.module.split(".")
        waits_for_weight_transfer = "weight_sync" in packages or "multiprocessing" in packages
        is_in_collective = "distributed" in packages
        return waits_for_weight_transfer, ranks_at_location[status.location], is_in_collective

    straggler = min(answers, key=blame_order)
    return straggler, f"it is {answers[straggler].location}"

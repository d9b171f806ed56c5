"""The driver's handle on all replicas of a generation engine.

`Sampler` takes requests from episodes or from `Model.sample`, routes them to replicas, and keeps calling each replica's
`generate` until they finish. It also pauses for a refit (a weight update), and resends the requests of a lost replica.

A *replica* is the engines that hold one copy of the model between them. A *group* is the requests with one seed, which
share a prompt. The *server* is the sampler's asyncio task that makes the calls.
"""

import asyncio
import threading
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from itertools import count
from typing import Any

from nemo_rl.errors import WorkerLost
from nemo_rl.generation.protocol import Completion, InFlight, Request
from nemo_rl.nn.feature_cache import FeatureCache
from nemo_rl.runtime.protocol import WorkerGroup

# The driver holds this many bytes of images' features between sampling and training. The policy computes others again.
FEATURE_BYTES = 2**27
_POLL_SECONDS = 0.01  # how often `sample_all` checks whether the engines have released its groups


class Router:
    """Assigns groups of requests to replicas. A group is identified by its seed.

    A group stays on the replica that has cached its prefix. New groups go to the least loaded replica, costliest first.
    """

    def __init__(self, replicas: int) -> None:
        self.replicas = replicas
        self._replica_by_seed: dict[int, int] = {}

    def route(self, requests: Mapping[int, Request], loads: Counter[int]) -> dict[int, int]:
        """Return the replica for each request id, and add the requests' costs to the replicas' `loads`."""
        costs = Counter[int]()
        for request in requests.values():
            costs[request.seed] += self.cost(request)
        for seed in sorted(costs, key=lambda seed: (seed not in self._replica_by_seed, -costs[seed])):
            least_loaded = min(range(self.replicas), key=loads.__getitem__)
            replica = self._replica_by_seed.setdefault(seed, least_loaded)
            loads[replica] += costs[seed]
        return {request_id: self._replica_by_seed[request.seed] for request_id, request in requests.items()}

    def forget(self, seed: int) -> int | None:
        """Forget a group that has ended, and return the replica that it was on."""
        return self._replica_by_seed.pop(seed, None)

    @staticmethod
    def cost(request: Request) -> int:
        """The most tokens that a request can compute. A group's shared prompt counts only for its first request."""
        prompt_tokens = len(request.prompt) if request.index == 0 else 0
        return prompt_tokens + request.max_new_tokens


@dataclass
class _Replica:
    """What the sampler knows about one replica."""

    queued: dict[int, Request] = field(default_factory=dict)  # to send with the next `generate`
    running: set[int] = field(default_factory=set)  # ids of the unfinished requests that it has been sent
    to_release: set[int] = field(default_factory=set)  # seeds to send with the next `release`
    releasing: set[int] = field(default_factory=set)  # seeds of the `release` call in progress


@dataclass(frozen=True)
class _Pending:
    """An unfinished request, and the future that its caller awaits."""

    request: Request
    answer: asyncio.Future[Completion]


class Sampler:
    """Answers each request as soon as it finishes. Requests may arrive at any time.

    `sample`, `release`, `drain` and `allow_recovery` run on one event loop at a time. `sample_all`, `refit` and `close`
    block, and are called from any other thread.

    Args:
        engines: The ranks of all replicas, replica by replica.
        replica_size: The number of ranks in a replica.
        recover: Replaces and refits a lost replica, or raises. Returns the ranks that have lost their requests.
        in_flight: Whether and how the engines take a refit while requests are running.
    """

    def __init__(
        self,
        engines: WorkerGroup,
        replica_size: int = 1,
        recover: Callable[[WorkerLost], Collection[int]] | None = None,
        in_flight: InFlight = None,
    ) -> None:
        self.engines = engines
        self.router = Router(engines.size // replica_size)
        self.features = FeatureCache(FEATURE_BYTES)  # of sampled images, until the policy's driver takes them
        self._replica_size = replica_size
        self._recover = recover
        self._in_flight = in_flight
        self._threads = ThreadPoolExecutor(max(1, self.router.replicas))  # a call to a replica blocks
        self._blocking_call = threading.Lock()  # `sample_all` and `refit` take turns

        self._request_ids = count()
        self._pending: dict[int, _Pending] = {}  # every unfinished request
        self._unrouted: dict[int, Request] = {}  # the unfinished requests that have no replica yet
        self._replicas = [_Replica() for _ in range(self.router.replicas)]
        self._loads = Counter[int]()  # by replica: the `Router.cost` of its unfinished requests
        self._calls: dict[asyncio.Future[Any], int] = {}  # the calls in progress, each with its replica
        # Groups for which an engine may hold state that nobody waits for: a cache for the next turn, or a cancelled
        # request. Releasing any other group needs no call to an engine.
        self._held_seeds: set[int] = set()
        self._released_seeds: set[int] = set()  # released, and not yet assigned to a replica's `to_release`
        self._lost: list[WorkerLost] = []  # losses that await recovery

        self._loop: asyncio.AbstractEventLoop | None = None  # the loop that requests come from
        self._server: asyncio.Task[None] | None = None  # calls the replicas while there is work
        self._new_work: asyncio.Future[None] | None = None  # wakes the server
        self._recovery: asyncio.Future[set[int]] | None = None
        self._error: Exception | None = None  # the last error that failed the pending requests
        self._is_paused = False
        self._may_recover = True
        self._is_in_sample_all = False

    async def sample(self, request: Request) -> Completion:
        """Sample one completion. The caller must `release` the request's seed once its group has ended."""
        request_id, answer = self._submit(request)
        try:
            return await answer
        except asyncio.CancelledError:
            if request_id in self._pending:
                self._held_seeds.add(request.seed)
            raise

    def sample_all(self, requests: Sequence[Request]) -> list[Completion]:
        """Sample a completion for each request, in order, and release their seeds. Blocks until all have finished.

        The requests run on the event loop that is using the sampler, beside any other groups, whose seeds must differ.
        If there is no such loop, one is started in another thread. Lost replicas are recovered, whatever
        `allow_recovery` has set.

        However it ends, Ctrl-C included, the engines no longer hold these requests, and the sampler stays usable. If
        there is no other work, no call to an engine is in progress, so the engines may be put to sleep.
        """
        if _running_loop() is not None and _running_loop() is self._loop:
            raise RuntimeError("sample_all would block the sampler's event loop; await sample instead")
        with self._blocking_call, self._borrow_or_start_loop() as loop:
            earlier_error = self._error if loop is self._loop else None
            gathering = asyncio.run_coroutine_threadsafe(self._gather(requests), loop)
            try:
                return gathering.result()
            finally:
                gathering.cancel()
                seeds = {request.seed for request in requests}
                asyncio.run_coroutine_threadsafe(self._end_sample_all(seeds, earlier_error), loop).result()

    def release(self, seed: int) -> None:
        """End a group: the engines drop its cached turns and any of its requests that were cancelled."""
        if seed in self._held_seeds:
            self._held_seeds.remove(seed)
            self._released_seeds.add(seed)
            self._wake_server()
        else:
            self.router.forget(seed)

    async def drain(self) -> None:
        """Wait until the engines are idle."""
        if self._server and not self._server.done():
            await asyncio.shield(self._server)

    async def allow_recovery(self, allowed: bool) -> None:
        """Allow or forbid replacing lost replicas. Forbidding waits for a recovery that has begun.

        Recovery takes weights from the policy, so it must be forbidden while the policy trains.
        """
        self._attach_to_running_loop()
        self._may_recover = allowed
        if not allowed:
            await self._wait_for_recovery()
        elif self._lost:
            self._wake_server()

    def refit(self, send: Callable[[], Collection[int] | None]) -> None:
        """Pause the engines, call `send` to update their weights, and resume.

        Running requests finish first, unless the engines take updates in flight. Queued requests wait. `send` returns
        the ranks that have lost their requests, if any.

        If an error has failed the requests on the event loop, this raises that error instead of calling `send`.
        """
        with self._blocking_call:
            loop = self._loop
            if loop is None or loop.is_closed():
                send()
                return
            asyncio.run_coroutine_threadsafe(self._pause(), loop).result()
            if self._error:
                raise self._error
            emptied_ranks = self._replace_lost_replicas()
            emptied_ranks.update(send() or ())
            loop.call_soon_threadsafe(self._resume, emptied_ranks)

    def close(self) -> None:
        """Wait for the calls in progress, and stop the sampler's threads."""
        self._threads.shutdown(cancel_futures=True)

    def _submit(self, request: Request) -> tuple[int, asyncio.Future[Completion]]:
        request_id = next(self._request_ids)
        answer = self._attach_to_running_loop().create_future()
        self._pending[request_id] = _Pending(request, answer)
        self._unrouted[request_id] = request
        if request.episode is not None:
            self._held_seeds.add(request.seed)
        self._wake_server()
        return request_id, answer

    def _attach_to_running_loop(self) -> asyncio.AbstractEventLoop:
        loop = asyncio.get_running_loop()
        if loop is not self._loop:
            self._loop = loop
            self._error = None  # any error has already been raised on the earlier loop
            self._is_paused = False
        return loop

    @contextmanager
    def _borrow_or_start_loop(self) -> Iterator[asyncio.AbstractEventLoop]:
        if self._loop is not None and self._loop.is_running():
            yield self._loop
        else:
            with _loop_in_thread() as loop:
                yield loop

    async def _gather(self, requests: Sequence[Request]) -> list[Completion]:
        self._is_in_sample_all = True
        self._is_paused = False  # no refit is in progress, but a failed refit may have left the sampler paused
        answers = [self._submit(request)[1] for request in requests]
        return await asyncio.gather(*answers)

    async def _end_sample_all(self, seeds: set[int], earlier_error: Exception | None) -> None:
        """Release the groups of a `sample_all`, and wait until the engines have dropped them."""
        try:
            self._held_seeds |= seeds & {pending.request.seed for pending in self._pending.values()}
            for seed in seeds:
                self.release(seed)
            # Other groups may keep the server busy indefinitely, so wait for it to end only if nothing is pending.
            while self._server and not self._server.done() and (self._is_releasing(seeds) or not self._pending):
                await asyncio.wait([self._server], timeout=_POLL_SECONDS)
        finally:
            self._is_in_sample_all = False
        if not self._may_recover:
            await self._wait_for_recovery()
        self._error = earlier_error  # the caller gets any newer error, so `refit` must not raise it again

    def _is_releasing(self, seeds: set[int]) -> bool:
        """Whether an engine has yet to confirm the release of any of these groups."""
        if seeds & self._released_seeds:
            return True
        return any(seeds & (replica.to_release | replica.releasing) for replica in self._replicas)

    async def _pause(self) -> None:
        self._is_paused = True
        await self.drain()

    def _resume(self, emptied_ranks: Collection[int]) -> None:
        self._is_paused = False
        self._requeue(emptied_ranks)
        self._wake_server()

    def _wake_server(self) -> None:
        if self._server and not self._server.done():
            if self._new_work and not self._new_work.done():
                self._new_work.set_result(None)
        elif not self._is_paused:
            # The task starts after the tasks that are ready now, so their requests reach the engines together.
            self._server = asyncio.create_task(self._serve())

    async def _serve(self) -> None:
        """Call the replicas until they have no work. An error fails all pending requests, but not later ones."""
        try:
            while True:
                try:
                    await self._call_and_recover()
                    return
                except Exception as error:
                    self._fail_pending(error)
                if self._calls:  # a replica takes one call at a time, and the results of these are no longer wanted
                    await asyncio.wait(self._calls)
                self._calls = {}
        except asyncio.CancelledError:  # the event loop is ending
            self._calls = {}
            self._forget_pending()

    async def _call_and_recover(self) -> None:
        await self._call_until_idle()
        while self._lost and (self._may_recover or self._is_in_sample_all) and not self._is_paused:
            self._recovery = self._in_thread(self._replace_lost_replicas)
            self._requeue(await self._recovery)
            await self._call_until_idle()

    async def _call_until_idle(self) -> None:
        """Keep a call going on each replica that has work. After a loss, only wait for the calls in progress."""
        while True:
            self._assign_to_replicas()
            if not self._lost:
                idle_replicas = set(range(self.router.replicas)) - set(self._calls.values())
                for index in sorted(idle_replicas):
                    self._start_call(index)
            if not self._calls:
                return
            self._new_work = asyncio.get_running_loop().create_future()
            await asyncio.wait([*self._calls, self._new_work], return_when=asyncio.FIRST_COMPLETED)
            for call in [call for call in self._calls if call.done()]:
                self._finish_call(call)

    def _assign_to_replicas(self) -> None:
        """Queue new requests and released groups for their replicas."""
        for request_id, index in self.router.route(self._unrouted, self._loads).items():
            self._replicas[index].queued[request_id] = self._unrouted.pop(request_id)
        while self._released_seeds:
            seed = self._released_seeds.pop()
            index = self.router.forget(seed) or 0
            self._replicas[index].to_release.add(seed)
            dropped = [request_id for request_id, pending in self._pending.items() if pending.request.seed == seed]
            for request_id in dropped:
                self._remove(request_id, index)

    def _start_call(self, index: int) -> None:
        """Call `release` or `generate` on an idle replica, if it has work."""
        replica = self._replicas[index]
        ranks = range(index * self._replica_size, (index + 1) * self._replica_size)
        replica.releasing = replica.to_release
        replica.to_release = set()
        if replica.releasing:
            self._calls[self._in_thread(self.engines.call_ranks, ranks, "release", replica.releasing)] = index
            return
        new_requests: dict[int, Request] = {}
        if not self._is_paused:
            new_requests = replica.queued
            replica.queued = {}
        replica.running |= new_requests.keys()
        stops_for_refit = self._is_paused and self._in_flight
        if replica.running and not stops_for_refit:
            self._calls[self._in_thread(self.engines.call_ranks, ranks, "generate", new_requests)] = index

    def _finish_call(self, call: asyncio.Future[Any]) -> None:
        index = self._calls.pop(call)
        try:
            completions = call.result()[0] or {}  # from the replica's first rank; `release` returns None
        except WorkerLost as error:
            self._lost.append(error)
            return
        for request_id in sorted(completions.keys() & self._pending.keys()):  # an error may have ended the others
            answer = self._remove(request_id, index)
            for features in completions[request_id].features:
                self.features.add(features)
            if not answer.done():
                answer.set_result(replace(completions[request_id], features=()))

    def _remove(self, request_id: int, index: int) -> asyncio.Future[Completion]:
        pending = self._pending.pop(request_id)
        self._loads[index] -= self.router.cost(pending.request)
        self._replicas[index].queued.pop(request_id, None)
        self._replicas[index].running.discard(request_id)
        return pending.answer

    def _fail_pending(self, error: Exception) -> None:
        self._error = error
        for pending in self._pending.values():
            if not pending.answer.done():
                pending.answer.set_exception(error)
            if self._is_in_sample_all:  # its caller may continue after the error, so engines must drop the request
                self._held_seeds.add(pending.request.seed)
        self._forget_pending()

    def _forget_pending(self) -> None:
        self._pending = {}
        self._unrouted = {}
        self._replicas = [_Replica(to_release=replica.to_release) for replica in self._replicas]
        self._loads = Counter()
        self._lost = []

    def _replace_lost_replicas(self) -> set[int]:
        """Recover from each loss. Returns the ranks that have lost their requests."""
        emptied_ranks: set[int] = set()
        for lost in self._lost:
            if self._recover is None:
                raise lost
            if lost.rank not in emptied_ranks:  # recovering one replica may find and replace another
                emptied_ranks.update(self._recover(lost))
        return emptied_ranks

    def _requeue(self, emptied_ranks: Collection[int]) -> None:
        """Queue again the requests that these ranks have lost. Other replicas keep theirs."""
        self._lost = []
        for index in {rank // self._replica_size for rank in emptied_ranks}:
            replica = self._replicas[index]
            lost_requests = {request_id: self._pending[request_id].request for request_id in sorted(replica.running)}
            self._replicas[index] = _Replica(queued=lost_requests | replica.queued)

    async def _wait_for_recovery(self) -> None:
        if self._recovery and not self._recovery.done():
            await asyncio.wait([self._recovery])

    def _in_thread(self, function: Callable[..., Any], *args: Any) -> asyncio.Future[Any]:
        call = asyncio.get_running_loop().run_in_executor(self._threads, function, *args)
        # Only the first error is raised. Retrieving the others keeps asyncio from logging them.
        call.add_done_callback(lambda _: call.cancelled() or call.exception())
        return call


def _running_loop() -> asyncio.AbstractEventLoop | None:
    try:
        return asyncio.get_running_loop()
    except RuntimeError:
        return None


@contextmanager
def _loop_in_thread() -> Iterator[asyncio.AbstractEventLoop]:
    """Run a new event loop in another thread for the length of the block, and then cancel its remaining tasks."""
    loop = asyncio.new_event_loop()
    block_ended = asyncio.Event()

    def run() -> None:
        with asyncio.Runner(loop_factory=lambda: loop) as runner:
            runner.run(block_ended.wait())

    thread = threading.Thread(target=run, name="sampler", daemon=True)
    thread.start()
    try:
        yield loop
    finally:
        loop.call_soon_threadsafe(block_ended.set)
        thread.join()

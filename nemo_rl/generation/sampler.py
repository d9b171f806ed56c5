"""The driver's asynchronous handle on the replicas of an engine."""

import asyncio
from collections import Counter
from collections.abc import Callable, Collection, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from itertools import count
from typing import Any

from nemo_rl.errors import WorkerLost
from nemo_rl.generation.protocol import Completion, InFlight, Request
from nemo_rl.runtime.protocol import WorkerGroup


class Router:
    """A group stays on the replica that has its prefix. A new one goes to the least loaded, the costliest first."""

    def __init__(self, replicas: int) -> None:
        self.replicas = replicas
        self._replica_of: dict[int, int] = {}  # by a group's seed

    def route(self, requests: Mapping[int, Request], loads: Counter[int]) -> dict[int, int]:
        """The replica of each request. Their costs are added to `loads`."""
        costs = Counter[int]()
        for request in requests.values():
            costs[request.seed] += self.cost(request)
        for seed in sorted(costs, key=lambda seed: (seed not in self._replica_of, -costs[seed])):
            loads[self._replica_of.setdefault(seed, min(range(self.replicas), key=loads.__getitem__))] += costs[seed]
        return {number: self._replica_of[request.seed] for number, request in requests.items()}

    def forget(self, seed: int) -> int | None:
        """That group has ended. Returns the replica that it was on."""
        return self._replica_of.pop(seed, None)

    @staticmethod
    def cost(request: Request) -> int:
        """The most tokens that it can take. A group's prompt is computed once."""
        return request.max_new_tokens + len(request.prompt) * (request.index == 0)


@dataclass
class _Replica:
    queue: dict[int, Request] = field(default_factory=dict)  # what its next call brings it
    running: set[int] = field(default_factory=set)
    ended: set[int] = field(default_factory=set)  # the groups of which it is yet to be told that


class Sampler:
    """Requests may come at any time, from one event loop. Each is answered as soon as it finishes."""

    def __init__(
        self,
        engines: WorkerGroup,
        replica_size: int = 1,
        recover: Callable[[WorkerLost], Collection[int]] | None = None,
        in_flight: InFlight = None,
    ) -> None:
        """`recover` replaces and refits a replica, or raises. It returns the engines that have lost their requests."""
        self.engines, self._replica_size, self._recover, self._in_flight = engines, replica_size, recover, in_flight
        self.router = Router(engines.size // replica_size)
        self._threads = ThreadPoolExecutor(max(1, self.router.replicas))  # a call to a replica blocks
        self._numbers = count()
        self._unfinished: dict[int, tuple[Request, asyncio.Future[Completion]]] = {}
        self._held: set[int] = set()  # the groups of which an engine may hold something that nobody waits for
        self._ended: set[int] = set()  # those of them that have been released
        self._start_over()
        self._loop: asyncio.AbstractEventLoop | None = None  # that requests may come from
        self._server: asyncio.Task[None] | None = None
        self._arrival: asyncio.Future[None] | None = None
        self._recovery: asyncio.Future[set[int]] | None = None
        self._error: Exception | None = None  # the last that ended requests
        self._is_paused, self._may_recover = False, True

    async def sample(self, request: Request) -> Completion:
        number, answer = next(self._numbers), self._own_loop().create_future()
        self._unfinished[number], self._unsent[number] = (request, answer), request
        if request.episode is not None:
            self._held.add(request.seed)
        self._wake()
        try:
            return await answer
        except asyncio.CancelledError:
            if number in self._unfinished:
                self._held.add(request.seed)
            raise

    def release(self, seed: int) -> None:
        """That group has ended. Its requests that nobody waits for any more are dropped."""
        if seed in self._held:
            self._held.remove(seed)
            self._ended.add(seed)
            self._wake()
        else:
            self.router.forget(seed)

    async def drain(self) -> None:
        """Wait until the engines are idle."""
        if self._server and not self._server.done():
            await asyncio.shield(self._server)

    async def allow_recovery(self, allowed: bool) -> None:
        """Recovery needs the policy, so it must wait while that trains. Forbidding it waits for one that has begun."""
        self._own_loop()
        self._may_recover = allowed
        if allowed and self._lost:
            self._wake()
        elif not allowed and self._recovery and not self._recovery.done():
            await asyncio.wait([self._recovery])

    def refit(self, send: Callable[[], Collection[int] | None]) -> None:
        """Call `send` between two calls of each engine, from outside the event loop.

        Requests that the engines have begun finish first, unless they take updates in flight. Others wait. `send`
        returns any engines that have lost their requests.
        """
        if (loop := self._loop) is None or loop.is_closed():
            send()
            return
        asyncio.run_coroutine_threadsafe(self._pause(), loop).result()
        if self._error:
            raise self._error
        emptied = self._mend()
        loop.call_soon_threadsafe(self._resume, {*emptied, *(send() or ())})

    def close(self) -> None:
        """Wait for the calls that are under way."""
        self._threads.shutdown(cancel_futures=True)

    def _own_loop(self) -> asyncio.AbstractEventLoop:
        """An error on an earlier loop has been raised there."""
        if (loop := asyncio.get_running_loop()) is not self._loop:
            self._loop, self._error, self._is_paused = loop, None, False
        return loop

    async def _pause(self) -> None:
        self._is_paused = True
        await self.drain()

    def _resume(self, emptied: Collection[int]) -> None:
        self._is_paused = False
        self._send_again(emptied)
        self._wake()

    def _start_over(self) -> None:
        """The engines have none of the unfinished requests."""
        self._unsent = {number: request for number, (request, _) in self._unfinished.items()}
        self._replicas, self._loads = [_Replica() for _ in range(self.router.replicas)], Counter[int]()
        self._lost: list[WorkerLost] = []

    def _send_again(self, emptied: Collection[int]) -> None:
        """These engines have none of their requests. The others keep theirs."""
        self._lost = []
        for index in {rank // self._replica_size for rank in emptied}:
            replica = self._replicas[index]
            again = {number: self._unfinished[number][0] for number in sorted(replica.running)}
            self._replicas[index] = _Replica(again | replica.queue)

    def _mend(self) -> set[int]:
        emptied: set[int] = set()
        for lost in self._lost:
            if self._recover is None:
                raise lost
            if lost.rank not in emptied:  # mending one may find another
                emptied.update(self._recover(lost))
        return emptied

    def _wake(self) -> None:
        if self._server and not self._server.done():
            if self._arrival and not self._arrival.done():
                self._arrival.set_result(None)
        elif not self._is_paused:
            # It starts after the tasks that are ready now, so their requests reach the engines together.
            self._server = asyncio.create_task(self._serve())

    async def _serve(self) -> None:
        try:
            while await self._until_idle() and self._may_recover and not self._is_paused:
                self._recovery = self._in_thread(self._mend)
                self._send_again(await self._recovery)
        except (Exception, asyncio.CancelledError) as error:
            if isinstance(error, Exception):  # or else the event loop ends
                self._error = error
                for _, answer in self._unfinished.values():
                    if not answer.done():
                        answer.set_exception(error)
            self._unfinished = {}
            self._start_over()

    async def _until_idle(self) -> list[WorkerLost]:
        """Keep a call going on each replica that has work. After a loss, only the calls under way are awaited."""
        calls: dict[asyncio.Future[Any], int] = {}
        while True:
            self._sort_out()
            for index in () if self._lost else sorted(set(range(self.router.replicas)) - set(calls.values())):
                if call := self._next_call(index):
                    calls[call] = index
            if not calls:
                return self._lost
            self._arrival = asyncio.get_running_loop().create_future()
            await asyncio.wait([*calls, self._arrival], return_when=asyncio.FIRST_COMPLETED)
            for call in [call for call in calls if call.done()]:
                index = calls.pop(call)
                try:
                    completions = call.result()[0] or {}
                except WorkerLost as error:
                    self._lost.append(error)
                    continue
                for number in sorted(completions.keys() & self._unfinished.keys()):  # an error may have ended others
                    if not (answer := self._remove(number, index)).done():
                        answer.set_result(completions[number])

    def _sort_out(self) -> None:
        """Give new requests and released groups to their replicas."""
        for number, index in self.router.route(self._unsent, self._loads).items():
            self._replicas[index].queue[number] = self._unsent.pop(number)
        while self._ended:
            index = self.router.forget(seed := self._ended.pop()) or 0
            self._replicas[index].ended.add(seed)
            for number in [number for number, (own, _) in self._unfinished.items() if own.seed == seed]:
                self._remove(number, index)

    def _next_call(self, index: int) -> asyncio.Future[Any] | None:
        replica, ranks = self._replicas[index], range(index * self._replica_size, (index + 1) * self._replica_size)
        if replica.ended:
            ended, replica.ended = replica.ended, set()
            return self._in_thread(self.engines.call_ranks, ranks, "release", ended)
        new: dict[int, Request] = {}
        if not self._is_paused:
            new, replica.queue = replica.queue, {}
        replica.running |= new.keys()
        if not replica.running or (self._is_paused and self._in_flight):
            return None
        return self._in_thread(self.engines.call_ranks, ranks, "generate", new)

    def _remove(self, number: int, index: int) -> asyncio.Future[Completion]:
        request, answer = self._unfinished.pop(number)
        self._loads[index] -= self.router.cost(request)
        self._replicas[index].queue.pop(number, None)
        self._replicas[index].running.discard(number)
        return answer

    def _in_thread(self, function: Callable[..., Any], *args: Any) -> asyncio.Future[Any]:
        call = asyncio.get_running_loop().run_in_executor(self._threads, function, *args)
        call.add_done_callback(lambda _: call.cancelled() or call.exception())  # only the first error is shown
        return call

"""The driver's asynchronous handle on the replicas of an engine."""

import asyncio
from collections import Counter
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from itertools import count
from typing import Any

from nemo_rl.base.workers import WorkerGroup
from nemo_rl.errors import WorkerLost
from nemo_rl.generation.protocol import Completion, Request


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


class Sampler:
    """Requests may come at any time, from one event loop. Each is answered as soon as it finishes."""

    def __init__(
        self, engines: WorkerGroup, replica_size: int = 1, recover: Callable[[WorkerLost], None] | None = None
    ) -> None:
        """`recover` replaces and refits the engines, or raises."""
        self.engines, self._replica_size, self._recover = engines, replica_size, recover
        self.router = Router(engines.size // replica_size)
        self._threads = ThreadPoolExecutor(max(1, self.router.replicas))  # a call to a replica blocks
        self._numbers = count()
        self._unfinished: dict[int, tuple[Request, asyncio.Future[Completion]]] = {}
        self._unsent: dict[int, Request] = {}
        self._held: set[int] = set()  # the groups of which an engine may hold something between turns
        self._ended: set[int] = set()  # those of them whose engine is yet to be told
        self._server: asyncio.Task[None] | None = None
        self._arrival: asyncio.Future[None] | None = None

    async def sample(self, request: Request) -> Completion:
        number, answer = next(self._numbers), asyncio.get_running_loop().create_future()
        self._unfinished[number], self._unsent[number] = (request, answer), request
        if request.episode is not None:
            self._held.add(request.seed)
        self._wake()
        return await answer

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

    def close(self) -> None:
        """Wait for the calls that are under way."""
        self._threads.shutdown(cancel_futures=True)

    def _wake(self) -> None:
        if self._server is None or self._server.done():
            # It starts after the tasks that are ready now, so their requests reach the engines together.
            self._server = asyncio.create_task(self._serve())
        elif self._arrival and not self._arrival.done():
            self._arrival.set_result(None)

    async def _serve(self) -> None:
        try:
            while lost := await self._until_idle():
                if self._recover is None:
                    raise lost
                await self._in_thread(self._recover, lost)
                self._unsent = {number: request for number, (request, _) in self._unfinished.items()}
        except Exception as error:
            for _, answer in self._unfinished.values():
                if not answer.done():
                    answer.set_exception(error)
        finally:
            self._unfinished, self._unsent = {}, {}

    async def _until_idle(self) -> WorkerLost | None:
        """Keep a call going on each replica that has work. After a loss, only the calls under way are awaited."""
        queues: list[dict[int, Request]] = [{} for _ in range(self.router.replicas)]
        releases: dict[int, set[int]] = {}  # by replica
        calls: dict[asyncio.Future[Any], int] = {}
        loads, lost = Counter[int](), None
        while True:
            for number, replica in self.router.route(self._unsent, loads).items():
                queues[replica][number] = self._unsent.pop(number)
            while self._ended:
                replica = self.router.forget(seed := self._ended.pop()) or 0
                releases.setdefault(replica, set()).add(seed)
                for number in [number for number, (own, _) in self._unfinished.items() if own.seed == seed]:
                    loads[replica] -= self.router.cost(self._unfinished.pop(number)[0])
                    queues[replica].pop(number, None)
            for replica in () if lost else sorted({*+loads, *releases} - set(calls.values())):
                if replica in releases:
                    calls[self._call(replica, "release", releases.pop(replica))] = replica
                else:
                    calls[self._call(replica, "generate", queues[replica])], queues[replica] = replica, {}
            if not calls:
                return lost
            self._arrival = asyncio.get_running_loop().create_future()
            await asyncio.wait([*calls, self._arrival], return_when=asyncio.FIRST_COMPLETED)
            for call in [call for call in calls if call.done()]:
                replica = calls.pop(call)
                try:
                    loads[replica] -= self._answer(call.result()[0] or {})
                except WorkerLost as error:
                    lost = lost or error

    def _call(self, replica: int, method: str, argument: object) -> asyncio.Future[Any]:
        ranks = range(replica * self._replica_size, (replica + 1) * self._replica_size)
        return self._in_thread(self.engines.call_ranks, ranks, method, argument)

    def _answer(self, completions: dict[int, Completion]) -> int:
        """Returns the load that they were. Those of requests that an error has already ended are dropped."""
        load = 0
        for number in sorted(completions.keys() & self._unfinished.keys()):
            request, answer = self._unfinished.pop(number)
            load += self.router.cost(request)
            if not answer.done():
                answer.set_result(completions[number])
        return load

    def _in_thread(self, function: Callable[..., Any], *args: Any) -> asyncio.Future[Any]:
        call = asyncio.get_running_loop().run_in_executor(self._threads, function, *args)
        call.add_done_callback(lambda _: call.cancelled() or call.exception())  # only the first error is shown
        return call

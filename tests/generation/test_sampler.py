import asyncio
import random
import signal
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager, nullcontext
from types import SimpleNamespace

import pytest

from nemo_rl.errors import WorkerLost
from nemo_rl.generation.sampler import Router, Sampler
from nemo_rl.nn.sampling import Sampling
from tests.support.engines import Asked, as_lists, engine_for, generate
from tests.support.waiting import until

GROUPS = [Asked([5, 6, 7 + n], 3, 20, n) for n in range(5)]


class Replicas:
    """Real engines in this process. `calls` has each call's replica and the seeds that it brought."""

    def __init__(self, folder, size):
        self.folder, self.size, self.calls, self.fail = folder, size, [], lambda *_: None
        self.replace()

    def replace(self, lost=None):
        self.engines = [engine_for(self.folder) for _ in range(self.size)]
        return range(self.size)

    def call_ranks(self, ranks, method, requests):
        if method == "release":
            return [self.engines[ranks[0]].release(requests)]
        self.calls.append((ranks[0], {request.seed for request in requests.values()}))
        self.fail(len(self.calls))
        return [self.engines[ranks[0]].generate(requests)]


def tokens(groups):
    return [[completion.tokens for completion in group] for group in groups]


def test_new_groups_go_to_the_least_loaded_and_stay_there():
    lengths = [int(random.Random(seed).lognormvariate(5, 1)) for seed in range(50)]
    requests = [
        request for n, length in enumerate(lengths) for request in Asked([0] * length, 4, 16, n).requests(Sampling())
    ]
    router, loads = Router(4), Counter()
    routed = router.route(dict(enumerate(requests)), loads)
    assert all(routed[n] == routed[n - n % 4] for n in routed)
    assert sum(loads.values()) == sum(lengths) + 50 * 64
    assert max(loads.values()) - min(loads.values()) <= sorted(lengths)[10] + 64
    busy = Counter({routed[0]: 10**6})
    assert router.route({0: requests[0]}, busy) == {0: routed[0]}
    router.forget(0)
    assert router.route({0: requests[0]}, busy) != {0: routed[0]}


def test_the_number_of_replicas_changes_no_sample(model_folder):
    with closing(Sampler(replicas := Replicas(model_folder(), 3))) as sampler:
        spread = generate(sampler, GROUPS, Sampling())
    assert tokens(spread) == tokens(generate(engine_for(model_folder()), GROUPS, Sampling()))
    assert sorted(len(seeds) for _, seeds in replicas.calls if seeds) == [1, 2, 2]


def test_an_episode_takes_its_next_turn_while_another_is_still_sampling(model_folder):
    replicas, ended = Replicas(model_folder(), 1), []

    async def episode(sampler, turns, length):
        for turn in range(turns):
            await sampler.sample(Asked([5, 6 + turn], 1, length, length).requests(Sampling(0))[0])
        ended.append(turns)

    async def both(sampler):
        await asyncio.gather(episode(sampler, 1, 100), episode(sampler, 3, 2))

    with closing(Sampler(replicas)) as sampler:
        asyncio.run(both(sampler))
    assert ended == [3, 1]


@pytest.mark.parametrize("call", [1, 4])
def test_the_requests_of_a_lost_replica_are_sampled_again(model_folder, call):
    def fail(number):
        if number == call:
            raise WorkerLost("It died.", "generator", 0)

    replicas = Replicas(model_folder(), 2)
    replicas.fail = fail
    with closing(Sampler(replicas, recover=replicas.replace)) as sampler:
        recovered = generate(sampler, GROUPS, Sampling())
    assert sum(len(seeds) for _, seeds in replicas.calls) > len(GROUPS)
    assert tokens(recovered) == tokens(generate(engine_for(model_folder()), GROUPS, Sampling()))


def test_an_error_reaches_those_who_wait_and_the_sampler_goes_on(model_folder):
    replicas = Replicas(model_folder(), 1)
    replicas.fail = lambda number: 1 / (number - 2)
    with closing(Sampler(replicas)) as sampler:
        with pytest.raises(ZeroDivisionError):
            generate(sampler, GROUPS, Sampling())
        again = generate(sampler, GROUPS, Sampling())
    assert tokens(again) == tokens(generate(engine_for(model_folder()), GROUPS, Sampling()))


def test_a_first_request_that_comes_during_a_refit_waits_for_it(model_folder):
    async def scenario():
        def send():
            waiting.append(asyncio.run_coroutine_threadsafe(sampler.sample(GROUPS[0].requests(Sampling())[0]), loop))
            asyncio.run_coroutine_threadsafe(asyncio.sleep(0.2), loop).result()
            assert not replicas.calls

        loop, waiting = asyncio.get_running_loop(), []
        await sampler.allow_recovery(False)
        await asyncio.to_thread(sampler.refit, send)
        assert len((await asyncio.wrap_future(waiting[0])).tokens)

    with closing(Sampler(replicas := Replicas(model_folder(), 1))) as sampler:
        asyncio.run(scenario())


def test_a_replica_that_was_replaced_along_with_another_is_not_replaced_again():
    mended = []
    with closing(Sampler(SimpleNamespace(size=2), recover=lambda lost: mended.append(lost.rank) or [0, 1])) as sampler:
        sampler._lost = [WorkerLost("It died.", "generator", rank) for rank in (0, 1)]
        assert sampler._replace_lost_replicas() == {0, 1} and mended == [0]


REQUESTS = [request for group in GROUPS for request in group.requests(Sampling())]


@contextmanager
def runner_loop(sampler):
    """A loop in another thread that uses the sampler as a rollout runner's does while the policy trains."""
    loop = asyncio.new_event_loop()
    thread = threading.Thread(target=loop.run_forever)
    thread.start()
    asyncio.run_coroutine_threadsafe(sampler.allow_recovery(False), loop).result()
    try:
        yield loop
    finally:
        asyncio.run_coroutine_threadsafe(sampler.drain(), loop).result()
        loop.call_soon_threadsafe(loop.stop)
        thread.join()
        loop.close()


def check_sample_all(sampler, folder):
    with ThreadPoolExecutor() as pool:  # this thread may be running a loop
        groups = pool.submit(generate, engine_for(folder), GROUPS, Sampling()).result()
    expected = [completion.tokens for group in groups for completion in group]
    assert [as_lists(completion).tokens for completion in sampler.sample_all(REQUESTS)] == expected


def test_sample_all_works_in_a_thread_whose_loop_is_running(model_folder):
    async def notebook_cell():
        check_sample_all(sampler, model_folder())
        assert sampler.sample_all([]) == []
        assert sampler.router.forget(GROUPS[0].seed) is None
        await sampler.allow_recovery(True)
        with pytest.raises(RuntimeError, match="would block"):
            sampler.sample_all(REQUESTS)

    with closing(Sampler(Replicas(model_folder(), 2))) as sampler:
        asyncio.run(notebook_cell())


@pytest.mark.parametrize("has_runner", [False, True])
@pytest.mark.parametrize("error", [ZeroDivisionError, KeyboardInterrupt, WorkerLost])
def test_a_failed_sample_all_leaves_the_engines_empty_and_the_sampler_usable(model_folder, has_runner, error):
    def fail(call):
        if call == 3:
            time.sleep(0.1)  # still in progress when the next call fails
        elif call == 4 and error is KeyboardInterrupt:
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
            time.sleep(0.05)
        elif call == 4:
            raise error("It died.", "generator", 0)

    replicas = Replicas(model_folder(), 2)
    replicas.fail = fail
    with closing(Sampler(replicas)) as sampler, runner_loop(sampler) if has_runner else nullcontext():
        with pytest.raises(error):
            sampler.sample_all(REQUESTS)
        for engine in replicas.engines:
            assert not engine._waiting and not engine._running
        sampler.refit(lambda: None)
        check_sample_all(sampler, model_folder())


def test_sample_all_runs_beside_other_groups_and_recovers_only_meanwhile(model_folder):
    def fail(call):
        if call in fatal_calls:
            raise WorkerLost("It died.", "generator", 0)

    def recover(lost):
        recoveries.append(lost)
        return replicas.replace()

    async def background_episode():
        while not finished.is_set():
            await sampler.sample(Asked([9, 8], 1, 30, 99).requests(Sampling())[0])

    fatal_calls = {2}
    recoveries = []
    finished = threading.Event()
    replicas = Replicas(model_folder(), 1)
    replicas.fail = fail
    with closing(Sampler(replicas, recover=recover)) as sampler, runner_loop(sampler) as loop:
        episode = asyncio.run_coroutine_threadsafe(background_episode(), loop)
        check_sample_all(sampler, model_folder())
        assert len(recoveries) == 1 and not episode.done()
        fatal_calls.add(len(replicas.calls) + 2)
        until(lambda: sampler._lost)
        time.sleep(0.05)
        assert len(recoveries) == 1
        finished.set()
        sampler.refit(lambda: None)
        episode.result()
        assert len(recoveries) == 2

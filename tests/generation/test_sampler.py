import asyncio
import random
from collections import Counter
from contextlib import closing
from types import SimpleNamespace

import pytest

from nemo_rl.errors import WorkerLost
from nemo_rl.generation.sampler import Router, Sampler
from nemo_rl.nn.sampling import Sampling
from tests.support.engines import Asked, engine_for, generate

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
        self.calls.append((ranks[0], {request.seed for request in requests.values()}))
        self.fail(len(self.calls))
        return [self.engines[ranks[0]].generate(requests)]


def tokens(groups):
    return [[completion.tokens for completion in group] for group in groups]


def test_new_groups_go_to_the_least_loaded_and_stay_there():
    lengths = [int(random.Random(seed).lognormvariate(5, 1)) for seed in range(50)]
    requests = [own for n, length in enumerate(lengths) for own in Asked([0] * length, 4, 16, n).requests(Sampling())]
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
        assert sampler._mend() == {0, 1} and mended == [0]

"""The buffer as a state machine. A seed draws its settings, the order in which groups finish, and its kills."""

import json
import random
from collections import Counter
from concurrent.futures import Future
from contextlib import nullcontext
from dataclasses import asdict, replace

import numpy as np
import pytest

from nemo_rl.base.failure import Failure
from nemo_rl.data.mixture import Mixture
from nemo_rl.data.schedule import Schedule
from nemo_rl.rollouts import buffer
from nemo_rl.rollouts.buffer import BufferState, PendingGroup, StalenessScheduler
from nemo_rl.rollouts.episode import Branch, Episode, Group, Interaction, to_batch
from nemo_rl.rollouts.scores import Score
from nemo_rl.rollouts.stored import INDEX, read_buffer, write_buffer
from nemo_rl.tracking.metrics import Timer
from tests.support.episodes import episode

ROWS = range(1000)


class Machine:
    """It stands in for the runner. A group's first token has the version under which it started."""

    def __init__(self, seed, folder):
        self.random, self.folder = (rng := random.Random(seed)), folder
        per_step, self.steps = rng.randint(1, 5), rng.choice([None, rng.randint(1, 15)])
        self.rows = ROWS if self.steps else ROWS[: rng.randint(1, 70)]
        self.schedule = Schedule(Mixture.of_rows(self.rows, seed), per_step, self.steps, None)
        self.max_draws, self.max_wait = rng.choice([None, None, 3]), rng.choice([None, 0])
        self.slow, self.age = rng.choice([0, 0.1, 0.5]), rng.randint(0, 4)
        self.in_order = self.max_wait is None and seed % 2 == 0
        self.saved = 0, 0, None, []
        self.resume()

    def resume(self):
        self.done, position, folder, log = self.saved
        self.log, self.running, self.schedule = list(log), {}, self.schedule.resumed(self.done, position)
        earlier = read_buffer(folder, self.schedule.row, with_groups=True)
        scheduler = StalenessScheduler(self.schedule, self.age, 0, self.done, earlier, self.in_order)
        self.buffer = buffer.Buffer(self, self.schedule, scheduler, 2, None, self.max_draws, self.max_wait)

    def waiting(self, timer):
        return nullcontext()

    def wait_for_any(self, futures, timeout):
        assert self.finish_one(futures), "it would wait for good"

    def report(self, groups):
        pass

    def start(self, requests):
        problems = {request.seed: request.problem for request in requests}
        held = [pending.seed for pending in self.buffer.scheduler.state.pending]
        assert len(set(held)) == len(held) and not problems.keys() & {entry[1] for entry in self.running.values()}
        started = {Future(): (row, seed, self.done, self.random.random() < self.slow) for seed, row in problems.items()}
        self.running |= started
        self.running = {future: entry for future, entry in self.running.items() if not future.cancelled()}
        assert len(self.running) <= (self.age + 1) * self.schedule.per_step
        return list(started)

    def finish_one(self, futures=None, *_):
        futures = [future for future in futures or self.running if not future.done()]
        if futures:
            (future,) = self.random.choices(futures, [0.01 if self.running[future][3] else 1 for future in futures])
            row, seed, version, _ = self.running.pop(future)
            branch = Branch(np.int32([1, 2]), np.ones(2, bool), np.float32([0, 0]), np.int32([version, self.done]))
            episodes = (Episode((branch,), score=Score(float(self.random.random() < 0.3))) for _ in range(2))
            future.set_result(Group(row, seed, tuple(episodes)))
        return futures

    def step(self):
        taken = self.buffer.take(self.done + 1, Timer())
        assert all(self.done - group.episodes[0].branches[0].versions[0] <= self.age for group in taken.chosen)
        for _ in range(self.random.randint(0, 2 * self.schedule.per_step)):  # while the policy trains
            self.finish_one()
        self.done += 1
        self.log.append(taken)

    def save(self):
        (folder := self.folder / str(self.random.random())).mkdir()
        write_buffer(self.buffer.state(), folder)
        self.saved = self.done, self.schedule.position(self.done), folder, list(self.log)


@pytest.mark.parametrize("seeds", [range(200), pytest.param(range(200, 600), marks=pytest.mark.slow)])
def test_no_order_of_events_deadlocks_passes_the_age_limit_or_loses_a_prompt(tmp_path, seeds):
    seen = Counter()
    for seed in seeds:
        machine = Machine(seed, tmp_path)
        while machine.done < len(machine.schedule):
            (event,) = machine.random.choices(["step", "save", "kill", "kill and change the age"], [12, 4, 1, 1])
            machine.age = machine.random.randint(0, 4) if "age" in event else machine.age
            {"step": machine.step, "save": machine.save}.get(event, machine.resume)()
            seen[event] += 1
        log, schedule = machine.log, machine.schedule
        used = [row for taken in log for row in (*(group.problem for group in taken.sampled), *taken.overdue)]
        assert sorted(used) == sorted(map(schedule.row, range(len(used)))), seed
        assert not machine.in_order or used == list(map(schedule.row, range(len(used)))), seed
        assert len(log) == machine.steps if machine.steps else len(used) == len(machine.rows)
        assert {len(taken.chosen) for taken in log[:-1]} <= {schedule.per_step} and log[-1].chosen
        assert not machine.buffer.state().pending and all(future.cancelled() for future in machine.running)
        overdue = sum(len(taken.overdue) for taken in log)
        assert machine.max_wait == 0 or not overdue
        seen.update(overdue=overdue, dropped=sum(len(taken.sampled) - len(taken.chosen) for taken in log))
    assert min(seen.values()) > len(seeds) / 6


def finished(scheduler, positions, score):
    for position in positions:
        scheduler.finish(position, Group(position, 0, (Episode(score=score),)))


def test_a_step_passes_a_slow_group_until_that_is_due():
    scheduler = StalenessScheduler(Schedule(Mixture.of_rows(ROWS), 1, None, None), 2, 0, 0, BufferState())
    for step in (1, 2, 3):
        finished(scheduler, [pending.position for pending in scheduler.admit(step) if pending.position], Score(1))
        ready = scheduler.ready(step)
        assert ([pending.position for pending in ready], scheduler.would_strand(ready)) == ([step], step == 3)
        scheduler.take(ready)


def test_failures_that_come_back_first_do_not_fill_a_step():
    scheduler = StalenessScheduler(Schedule(Mixture.of_rows(ROWS), 2, None, None), 1, 0, 0, BufferState())
    scheduler.admit(1)
    finished(scheduler, [1, 3], Score(failures=[Failure("no", "no")]))
    assert scheduler.ready(1) is None
    finished(scheduler, [0], Score(1))
    assert [pending.position for pending in scheduler.ready(1)] == [0, 1]


@pytest.mark.parametrize("experts", [None, np.arange(12, dtype=np.int16).reshape(2, 3, 2)[:, ::2]])
def test_a_stored_group_comes_back_whole(tmp_path, experts):
    branch = Branch(np.int32([1, 2, 3]), np.array([0, 1, 1], bool), np.float32([-1, -2]), np.int32([4, 5]), experts)
    messages = [{"role": "user", "content": "\ud800é"}]
    score = Score(1.0, {"a": None}, (), {"b": [1]}, {"c": 2.0}, {"a": 0.5}, (0.25, 0.5), {"a": (0.5, 1.0)})
    first = Episode((branch, branch), (2, 2), "text", stop_reason="finished", max_new_tokens=9, score=score)
    talk = Interaction(messages, messages, 1, 2, 3, 1, (), False, True, (0, 2))
    episodes = first, replace(first, branches=(), turn_lengths=(), score=Score(), interaction=talk)
    state = BufferState((PendingGroup(7, 2**61, 4, Group("7", 2**61, episodes)), PendingGroup(9, 1, 5)), (6, 2))
    write_buffer(state, tmp_path)
    np.testing.assert_equal(asdict(read_buffer(tmp_path, str, with_groups=True)), asdict(state))


def test_a_buffer_from_before_rewards_per_turn_still_makes_a_batch(tmp_path):
    forked = episode([([1], [2, 3], [0, 0]), ([1, 2, 3, 4], [5], [0]), ([6], [7, 8, 9], [0, 0, 0])], reward=2.0)
    write_buffer(BufferState((PendingGroup(0, 0, 0, Group("0", 0, (forked, Episode()))),)), tmp_path)
    index = json.loads((tmp_path / INDEX).read_text())
    for stored in index["prompts"][0]["episodes"]:
        del stored["turn_lengths"]
        stored["score"] = {
            name: stored["score"][name] for name in ("reward", "parts", "failures", "details", "metrics")
        }
    (tmp_path / INDEX).write_text(json.dumps(index))

    episodes = read_buffer(tmp_path, str, with_groups=True).pending[0].group.episodes
    assert [opened.turn_lengths for opened in episodes] == [(2, 1, 3), ()]
    assert to_batch(episodes).per_target["reward"].tolist() == [0, 0, 0, 0, 0, 2]

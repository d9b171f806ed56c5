"""Which prompts are sampled for a step, and which of their groups it trains on."""

from dataclasses import dataclass
from functools import partial

from nemo_rl.data.order import Schedule
from nemo_rl.data.problems import Problem
from nemo_rl.nn.sampling import Sampling
from nemo_rl.rollouts.episode import Group
from nemo_rl.rollouts.runner import Runner
from nemo_rl.rollouts.summary import check_any_scored
from nemo_rl.tracking.timer import Timer


@dataclass(frozen=True)
class Buffer:
    """It admits a prompt only in the step that trains on it, so its whole state is the schedule's position."""

    runner: Runner
    schedule: Schedule[Problem]
    group_size: int
    sampling: Sampling
    seed: int
    max_draws: int | None = None  # for dynamic sampling, which draws again while groups lack a signal

    def take(self, step: int, timer: Timer) -> tuple[list[Group], list[Group]]:
        """All groups that were sampled, and those to train on."""
        collect = partial(self.runner.collect, size=self.group_size, sampling=self.sampling, timer=timer)
        sampled = collect(self.schedule.rows_of(step), (self.seed, step))
        check_any_scored(sampled)
        if self.max_draws is None:
            return sampled, sampled
        wanted = len(sampled)
        for draw in range(1, self.max_draws):
            if sum(group.has_signal for group in sampled) >= wanted or not (more := self.schedule.draw_again(step)):
                break
            sampled += collect(more, (self.seed, step, draw))
        # Groups without a signal fill what is missing, so that a step keeps its size.
        return sampled, sorted(sampled, key=lambda group: not group.has_signal)[:wanted]

"""What a job that samples needs before any model is loaded: its problems, environment, rewards and engine."""

import asyncio
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from typing import Any

from nemo_rl.base.streams import printable, say
from nemo_rl.config import GRPOJob
from nemo_rl.data.problems import Problem
from nemo_rl.distributed.shape import Shape
from nemo_rl.envs.single_turn import SingleTurn
from nemo_rl.generation.backends import engine_spec
from nemo_rl.generation.stops import Stops
from nemo_rl.nn.sampling import Sampling
from nemo_rl.rewards.outcomes import Call
from nemo_rl.rewards.pool import Rewards
from nemo_rl.rollouts.episode import Episode, Group
from nemo_rl.rollouts.runner import Runner
from nemo_rl.rollouts.summary import check_any_scored, failures, samples
from nemo_rl.session.caller import Caller
from nemo_rl.session.inputs import Model, load_problems
from nemo_rl.tracking.samples import failure_report, shorten

TRIED_ROWS, TRIED_TEXT = 3, "I think that it is 7."


class Task:
    def __init__(self, job: GRPOJob, model: Model, shape: Shape, caller: Caller, for_training: bool = True) -> None:
        config, limit = job.policy.generation, job.policy.max_total_sequence_length
        self.problems = load_problems(job, model, caller.rows, for_training)
        self.sampling = Sampling(config.temperature, config.top_k, config.top_p)
        self.environment = SingleTurn(model.tokenizer, job.max_new_tokens, limit, model.end_ids)
        stops = Stops(model.end_ids.union(config.stop_token_ids or []), config.stop_strings or [], model.tokenizer)
        longest = min(self.problems.longest + job.max_new_tokens, limit)
        replays = for_training and job.policy.router_replay.enabled
        self.engine = engine_spec(
            config, shape.on_gpus, model.name, model.config, job.policy.precision, stops, longest, replays
        )
        self.rewards = Rewards(job.env, self.problems.columns, caller.rewards)

    def close(self) -> None:
        self.rewards.close()

    def runner(self, *connections: Any) -> closing[Runner]:
        """The arguments are those of `Runner` that follow its environment and rewards."""
        return closing(Runner(self.environment, self.rewards, *connections))

    def try_rewards(self, problems: Sequence[Problem]) -> None:
        """Show what each row's own answer and a made-up one would earn. Raises if the reward fails for all."""
        with ThreadPoolExecutor(1) as thread:  # this one may have an event loop already
            groups = [thread.submit(asyncio.run, self._tried(problem)).result() for problem in problems[:TRIED_ROWS]]
        say("Trying the reward on made-up completions:")
        for sample in samples(groups):
            notes = ", ".join(f"{name} {value}" for name, value in {**sample.rewards, **sample.details}.items())
            earned = f"{sample.failure or f'reward {sample.reward:g}'} ({notes})"
            say(f"  {sample.row}: {shorten(sample.completion, 60)!r} → {earned}")
        for report in {own.kind: failure_report(own, sample) for own, sample in failures(groups)}.values():
            print(printable(report, keep="\n"))
        check_any_scored(groups)

    async def _tried(self, problem: Problem) -> Group:
        texts = [*filter(None, [problem.answer]), TRIED_TEXT]
        tokens = [self.environment.tokenizer.encode(text, add_special_tokens=False) for text in texts]
        scores = await self.rewards.score(Call(problem.prompt, problem.answer, problem.row.columns, texts, tokens))
        return Group(problem, 0, tuple(Episode(text=text, score=own) for text, own in zip(texts, scores, strict=True)))

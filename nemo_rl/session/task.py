"""What a job that samples needs before any model is loaded: its problems, environment, rewards and engine."""

from collections.abc import Callable, Sequence
from contextlib import closing

import numpy as np

from nemo_rl.base.streams import say, warn
from nemo_rl.config import GRPOJob
from nemo_rl.data.problems import Problem
from nemo_rl.distributed.shape import Shape
from nemo_rl.envs.single_turn import SingleTurn
from nemo_rl.generation.backends import engine_spec
from nemo_rl.generation.protocol import Completion
from nemo_rl.generation.sampler import Sampler
from nemo_rl.generation.stops import Stops
from nemo_rl.nn.sampling import Sampling
from nemo_rl.rewards.pool import Rewards
from nemo_rl.rollouts.episode import Episode, Group
from nemo_rl.rollouts.runner import Progress, Runner
from nemo_rl.rollouts.summary import check_any_scored, failures, samples
from nemo_rl.session.caller import Caller
from nemo_rl.session.inputs import Model, load_problems
from nemo_rl.tracking.run import Run
from nemo_rl.tracking.samples import shorten

TRIED_ROWS, TRIED_TEXT = 3, "I think that it is 7."


class Task:
    def __init__(self, job: GRPOJob, model: Model, shape: Shape, caller: Caller, for_training: bool = True) -> None:
        config, limit = job.policy.generation, job.policy.max_total_sequence_length
        self.problems = load_problems(job, model, caller.rows, for_training)
        self.sampling = Sampling(config.temperature, config.top_k, config.top_p)
        self.environment = SingleTurn(model.tokenizer, job.max_new_tokens, limit, model.end_ids)
        stops = Stops(model.end_ids.union(config.stop_token_ids or []), config.stop_strings or [], model.tokenizer)
        longest = min(self.problems.longest + job.max_new_tokens, limit)
        self.engine = engine_spec(config, shape.on_gpus, model.name, model.config, job.policy.precision, stops, longest)
        self.rewards = Rewards(job.env, self.problems.columns, caller.rewards)

    def close(self) -> None:
        self.rewards.close()

    def runner(self, sampler: Callable[[], Sampler], progress: Callable[[], Progress], run: Run) -> closing[Runner]:
        return closing(Runner(self.environment, self.rewards, sampler, progress, run.record_failure))

    def try_rewards(self, problems: Sequence[Problem]) -> None:
        """Show what some made-up completions would earn. Raises if the reward fails for all of them."""
        groups = [self._tried(problem) for problem in problems[:TRIED_ROWS]]
        say("Trying the reward on made-up completions:")
        for sample in samples(groups):
            notes = ", ".join(f"{name} {value}" for name, value in {**sample.rewards, **sample.details}.items())
            earned = sample.failure or f"reward {sample.reward:g} ({notes})"
            say(f"  {sample.row}: {shorten(sample.completion, 60)!r} → {earned}")
        for failure, sample in {own.kind: (own, sample) for own, sample in failures(groups)}.values():
            warn(f"{failure.cause}, for {sample.row}.")
            for line in (*failure.traceback.splitlines(), *sample.describe_input()):
                say(line)
        check_any_scored(groups)

    def _tried(self, problem: Problem) -> Group:
        episodes = []
        for text in filter(None, (problem.answer, TRIED_TEXT)):
            tokens = np.array(self.environment.tokenizer.encode(text, add_special_tokens=False), np.int32)
            completion = Completion(tokens, np.zeros(len(tokens), np.float32), np.zeros_like(tokens), "stop_token")
            episodes.append(Episode(text=text).with_turn(problem.tokens, completion))
        with closing(Runner(self.environment, self.rewards)) as runner:
            return runner.score(problem, episodes)

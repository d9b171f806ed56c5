"""What a job that samples needs before any model is loaded: its problems, environment, rewards and engine."""

import asyncio
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from typing import Any

from nemo_rl.base.streams import printable, say
from nemo_rl.chat.replies import NO_PARSER, check_writes_tools, find_parser
from nemo_rl.client.model_info import ModelInfo
from nemo_rl.config import RolloutJob
from nemo_rl.data.gold_answers import one_answer
from nemo_rl.data.problems import Problem
from nemo_rl.envs.agent import Agent
from nemo_rl.envs.dialogue import Dialogue
from nemo_rl.envs.endpoint import Endpoint
from nemo_rl.envs.processes import EpisodeProcesses
from nemo_rl.envs.rewards.pool import Rewards
from nemo_rl.envs.single_turn import SingleTurn
from nemo_rl.envs.transcript import Chat
from nemo_rl.errors import UserError
from nemo_rl.generation.backends import engine_spec
from nemo_rl.generation.stops import Stops
from nemo_rl.nn.sampling import Sampling
from nemo_rl.rollouts.episode import Episode, Group
from nemo_rl.rollouts.runner import Environment, Runner
from nemo_rl.rollouts.scores import Call
from nemo_rl.rollouts.summary import check_any_scored, failures, samples
from nemo_rl.run.caller import PythonInputs
from nemo_rl.run.inputs import length_limit, load_problems
from nemo_rl.runtime.layout import ClusterLayout
from nemo_rl.runtime.ray.cluster import cluster_address
from nemo_rl.runtime.ray.remote_actor import RemoteActor
from nemo_rl.tracking.samples import failure_report, shorten

TRIED_ROWS, TRIED_TEXT = 3, "I think that it is 7."


class Task:
    def __init__(
        self, job: RolloutJob, model: ModelInfo, shape: ClusterLayout, caller: PythonInputs, for_training: bool = True
    ) -> None:
        config, limit = job.policy.generation, length_limit(job, model.config).tokens
        with ExitStack() as stack:
            self._processes = processes = None
            if job.env.program:
                self._processes = processes = stack.enter_context(closing(EpisodeProcesses(job.env, caller.program)))
            self._turns = SingleTurn(model.tokenizer, job.max_new_tokens, limit, model.end_ids)
            self.environment = _multi_turn(job, model, self._turns, processes, stack) if processes else self._turns
            program = processes.description if processes else None
            self.problems = load_problems(job, model, caller.rows, for_training, program)
            if program:
                program.check_columns(self.problems.columns)
            self.sampling = Sampling(config.temperature, config.top_k, config.top_p)
            stop_ids = model.end_ids.union(config.stop_token_ids or [])
            stops = Stops(stop_ids, config.stop_strings or [], model.tokenizer, self._turns.text_of)
            self.longest = limit if processes else min(self.problems.longest + job.max_new_tokens, limit)
            replays = for_training and job.policy.router_replay.enabled
            in_flight = job.in_flight if for_training else None
            self.engine = engine_spec(
                config,
                shape.on_gpus,
                model.name,
                model.config,
                job.policy.precision,
                stops,
                self.longest,
                replays,
                in_flight,
                for_training,
                job.policy.lora if for_training else None,
            )
            if job.env.on_other_nodes and cluster_address() is None:
                raise UserError("env.on_other_nodes=true needs a cluster. Set RAY_ADDRESS, or remove the key.")
            place = RemoteActor if job.env.on_other_nodes else None
            self.rewards = stack.enter_context(closing(Rewards(job.env, self.problems.columns, caller.rewards, place)))
            scores_itself = job.env.agent or (program and program.has_get_reward and not job.env.reward)
            self._may_try = job.env.functions and not scores_itself
            self.close = stack.pop_all().close

    def code(self) -> dict[str, str]:
        """Digests of the users' code, by name."""
        return self.rewards.code() | (self._processes.code() if self._processes else {})

    def runner(self, *connections: Any) -> closing[Runner]:
        """The arguments are those of `Runner` that follow its environment and rewards."""
        return closing(Runner(self.environment, self.rewards, *connections))

    def try_rewards(self, problems: Sequence[Problem]) -> None:
        """Show what each row's own answer and a made-up one would earn. Raises if the reward fails for all."""
        if not self._may_try:  # only a real episode gives them something to score
            return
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
        texts = [*filter(None, [problem.answer and one_answer(problem.answer)]), TRIED_TEXT]
        tokens = [self._turns.tokenizer.encode(text, add_special_tokens=False) for text in texts]
        dialogues = [(problem.prompt, [{"role": "assistant", "content": text}]) for text in texts if self._processes]
        call = Call(problem.prompt, problem.answer, problem.row.columns, texts, tokens, dialogues=dialogues)
        scores = await self.rewards.score(call)
        return Group(problem, 0, tuple(Episode(text=text, score=own) for text, own in zip(texts, scores, strict=True)))


def _multi_turn(
    job: RolloutJob, model: ModelInfo, turns: SingleTurn, processes: EpisodeProcesses, stack: ExitStack
) -> Environment:
    env, tools = job.env, processes.description.tools
    if tools:
        check_writes_tools(model.encoder, tools)
    parser = find_parser(model.encoder, bool(tools or env.agent), env.tool_parser)
    if tools and not parser.name:
        raise UserError(NO_PARSER)
    names = ", ".join(tool["function"]["name"] for tool in tools)
    limit = length_limit(job, model.config)
    say(
        f"Episodes have up to {job.max_turns} turns and {turns.max_length:,} tokens."
        + f" {limit.key} sets that length." * bool(limit.key and not limit.is_stated)
        + f" Tools: {names}." * bool(tools)
        + f" Calls are read by {parser.name}." * bool(parser.name and (tools or env.agent))
    )
    parts = env, Chat(model.encoder, parser, turns, model.vocabulary), processes, job.max_turns
    if not env.agent:
        return Dialogue(*parts)
    endpoint = Endpoint(env.endpoint_host, env.endpoint_port, job.policy.model_name)
    return Agent(*parts, stack.enter_context(closing(endpoint)))

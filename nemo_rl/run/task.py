"""The task of a job that samples: its problems, its environment, its rewards, and the settings of its engines."""

import asyncio
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from typing import Any

from nemo_rl.base.streams import printable, say
from nemo_rl.chat.parser_choice import NO_PARSER, check_writes_tools, find_parser
from nemo_rl.client.model_info import ModelInfo
from nemo_rl.data.gold_answers import first_accepted_answer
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
from nemo_rl.generation.protocol import Stops
from nemo_rl.nn.sampling import Sampling
from nemo_rl.rollouts.episode import Episode, Group
from nemo_rl.rollouts.runner import Environment
from nemo_rl.rollouts.scores import Call
from nemo_rl.rollouts.summary import check_any_scored, failures, samples
from nemo_rl.run.job import RolloutJob
from nemo_rl.run.rows import GivenRows, length_limit, load_problems
from nemo_rl.runtime.layout import ClusterLayout
from nemo_rl.runtime.start import has_cluster
from nemo_rl.tracking.samples import failure_report, shorten

DRY_RUN_ROWS = 3
DRY_RUN_COMPLETION = "I think that it is 7."


class Task:
    """Everything that a job needs to sample and score episodes, except the model, which is not loaded.

    It starts the processes that run the user's code, so close it after use.

    Attributes:
        problems: The prepared training and validation prompts.
        environment: Plays and scores one kind of episode.
        rewards: The reward functions.
        sampling: The distribution that training episodes are sampled from.
        longest: The most tokens that a sequence can have.
        engine: How to build the generation engines.
    """

    def __init__(
        self,
        job: RolloutJob,
        model: ModelInfo,
        layout: ClusterLayout,
        rows: GivenRows,
        rewards: Mapping[str, Callable[..., Any]],
        program: Mapping[str, Callable[..., Any]],
        for_training: bool = True,
    ) -> None:
        """`rows`, `rewards` and `program` are the objects of a Python caller, as in `PythonInputs`."""
        generation = job.policy.generation
        max_length = length_limit(job, model.config).tokens
        self.sampling = Sampling(generation.temperature, generation.top_k, generation.top_p)
        self._single_turn = SingleTurn(model.tokenizer, job.max_new_tokens, max_length, model.end_ids)
        self._processes: EpisodeProcesses | None = None
        self.environment: Environment = self._single_turn
        with ExitStack() as stack:
            description = None
            if job.env.program:
                self._processes = stack.enter_context(closing(EpisodeProcesses(job.env, program)))
                self.environment = _multi_turn_environment(job, model, self._single_turn, self._processes, stack)
                description = self._processes.description
            self.problems = load_problems(job, model, rows, for_training, description)
            if description:
                description.check_columns(self.problems.columns)
            self.longest = max_length if description else min(self.problems.longest + job.max_new_tokens, max_length)

            stop_strings = generation.stop_strings or []
            self.engine = engine_spec(
                generation,
                layout.on_gpus,
                model.name,
                model.config,
                job.policy.precision,
                stops=Stops(model.stop_ids(generation), stop_strings, model.tokenizer, self._single_turn.text_of),
                max_length=self.longest,
                with_experts=for_training and job.policy.router_replay.enabled,
                in_flight=job.async_rollouts.in_flight if for_training else None,
                has_policy=for_training,
                adapter=job.policy.lora if for_training else None,
            )
            self.rewards = stack.enter_context(closing(_start_rewards(job, self.problems.columns, rewards)))
            scores_itself = job.env.agent or (description and description.has_get_reward and not job.env.reward)
            self._can_try_rewards = job.env.functions and not scores_itself  # else only a real episode has a score
            self.close = stack.pop_all().close

    def code_digests(self) -> dict[str, str]:
        """A digest of each piece of the user's code, by name."""
        return self.rewards.code() | (self._processes.code() if self._processes else {})

    def try_rewards(self, problems: Sequence[Problem]) -> None:
        """For a dry run: show what a few rows' own answers and a made-up one would earn. Raises if all fail."""
        if not self._can_try_rewards:
            return
        with ThreadPoolExecutor(1) as thread:  # the caller's thread may have an event loop already
            groups = []
            for problem in problems[:DRY_RUN_ROWS]:
                future = thread.submit(asyncio.run, self._score_made_up(problem))
                self.rewards.wait_for_any([future])
                groups.append(future.result())
        say("Trying the reward on made-up completions:")
        for sample in samples(groups):
            outcome = sample.failure or f"reward {sample.reward:g}"
            details = ", ".join(f"{name} {value}" for name, value in {**sample.rewards, **sample.details}.items())
            say(f"  {sample.row}: {shorten(sample.completion, 60)!r} → {outcome} ({details})")
        reports_by_kind = {failure.kind: failure_report(failure, sample) for failure, sample in failures(groups)}
        for report in reports_by_kind.values():
            print(printable(report, keep="\n"))
        check_any_scored(groups)

    async def _score_made_up(self, problem: Problem) -> Group:
        gold_answer = problem.answer and first_accepted_answer(problem.answer)
        texts = [gold_answer, DRY_RUN_COMPLETION] if gold_answer else [DRY_RUN_COMPLETION]
        tokens = [self._single_turn.tokenizer.encode(text, add_special_tokens=False) for text in texts]
        dialogues = [(problem.prompt, [{"role": "assistant", "content": text}]) for text in texts if self._processes]
        call = Call(problem.prompt, problem.answer, problem.row.columns, texts, tokens, dialogues=dialogues)
        scores = await self.rewards.score(call)
        episodes = tuple(Episode(text=text, score=score) for text, score in zip(texts, scores, strict=True))
        return Group(problem, 0, episodes)


def _start_rewards(job: RolloutJob, columns: Sequence[str], objects: Mapping[str, Callable[..., Any]]) -> Rewards:
    """Start the reward functions: in this process, in child processes, or on the cluster's other nodes."""
    if not job.env.on_other_nodes:
        is_local = job.cluster.runtime == "local"
        return Rewards(job.env, columns, objects, in_process=is_local, on_waiting_thread=is_local)
    if not has_cluster(job.cluster):
        raise UserError(
            "env.on_other_nodes=true needs a cluster. Set RAY_ADDRESS and cluster.runtime=ray, or remove the key."
        )
    from nemo_rl.runtime.ray.remote_actor import RemoteActor  # which imports Ray

    return Rewards(job.env, columns, objects, RemoteActor)


def _multi_turn_environment(
    job: RolloutJob, model: ModelInfo, single_turn: SingleTurn, processes: EpisodeProcesses, stack: ExitStack
) -> Environment:
    """A dialogue with tools, an environment or a simulated user; or an agent, whose endpoint `stack` will close."""
    env, tools = job.env, processes.description.tools
    may_call_tools = bool(tools or env.agent)
    if tools:
        check_writes_tools(model.encoder, tools)
    parser = find_parser(model.encoder, may_call_tools, env.tool_parser)
    if tools and not parser.name:
        raise UserError(NO_PARSER)

    limit = length_limit(job, model.config)
    sentences = [f"Episodes have up to {job.max_turns} turns and {limit.tokens:,} tokens."]
    if limit.key and not limit.is_stated:
        sentences.append(f"{limit.key} sets that length.")
    if tools:
        sentences.append(f"Tools: {', '.join(tool['function']['name'] for tool in tools)}.")
    if parser.name and may_call_tools:
        sentences.append(f"Calls are read by {parser.name}.")
    say(" ".join(sentences))

    chat = Chat(model.encoder, parser, single_turn, model.vocab_size)
    if not env.agent:
        return Dialogue(env, chat, processes, job.max_turns)
    endpoint = stack.enter_context(closing(Endpoint(env.endpoint_host, env.endpoint_port, job.policy.model_name)))
    return Agent(env, chat, processes, job.max_turns, endpoint)

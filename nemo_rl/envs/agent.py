"""Episodes that the user's own program runs, by calling the endpoint."""

import asyncio
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from nemo_rl.chat.call_formats import Tools
from nemo_rl.chat.messages import Messages
from nemo_rl.chat.prefix_cache import PrefixCache
from nemo_rl.chat.rendering import scrubbed
from nemo_rl.chat.replies import NO_PARSER
from nemo_rl.data.problems import Problem
from nemo_rl.envs.chat_api import ApiError, ChatRequest, ConversationReader
from nemo_rl.envs.endpoint import WRONG_KEY, Endpoint
from nemo_rl.envs.multi_turn import MultiTurn
from nemo_rl.envs.processes import CodeFailed, timed_out
from nemo_rl.envs.transcript import ContextFull, Prompt, Reply, Transcript
from nemo_rl.errors import UserError
from nemo_rl.rollouts.episode import LENGTH_LIMITS, Episode, Interaction
from nemo_rl.rollouts.runner import ScoreCall, TokenCompleter
from nemo_rl.rollouts.scores import Failure, Score

MAX_IDLE_REQUESTS = 50  # in a row, that are refused or are retries. An agent that sends more is stuck in a loop
# The limit behind each of these codes of an error.
_LIMITS = {
    **dict.fromkeys(("context_length_exceeded", "request_too_large"), "max_total_sequence_length"),
    "max_rollout_turns": "max_rollout_turns",
}

type _Answer = asyncio.Task[list[Reply]]
# The conversations that the log has, as a tree with a message's role and content on each edge.
type _Logged = dict[tuple[str, str] | None, _Logged]


@dataclass
class Agent(MultiTurn):
    endpoint: Endpoint
    scores_itself: bool = False  # whether it has returned a reward so far

    async def play(self, problem: Problem, complete: TokenCompleter) -> Episode:
        return await _AgentEpisode(self, problem, Transcript(self.chat, complete)).play()

    async def score(self, problem: Problem, episodes: Sequence[Episode], rewards: ScoreCall) -> list[Score]:
        return await super().score(problem, list(map(self._on_its_own_scale, episodes)), rewards)

    def _on_its_own_scale(self, episode: Episode) -> Episode:
        """If env.reward scored only the episodes that did not finish, that could pay better than finishing."""
        is_its_job = self.scores_itself or self.config.reward is None
        if not (is_its_job and (own := episode.interaction) and own.is_cut_short and own.needs_rewards):
            return episode
        score = self.unfinished_score(episode.stop_reason)
        return replace(episode, score=score, interaction=replace(own, needs_rewards=False))


@dataclass
class _AgentEpisode:
    """Implements `Served`."""

    env: Agent
    problem: Problem
    transcript: Transcript
    log: Messages = field(default_factory=list)  # each message once, in the order in which it came
    opening: int = 0
    faults: list[Failure] = field(default_factory=list)
    _logged: _Logged = field(default_factory=dict)
    _recently_logged: PrefixCache[_Logged] = field(default_factory=PrefixCache)  # where each ends in that tree
    _under_way: set[_Answer] = field(default_factory=set)
    # By the digest of a request: the answers whose client has hung up, and the latest answer.
    _undelivered: dict[bytes, list[_Answer]] = field(default_factory=dict)
    _latest: dict[bytes, _Answer] = field(default_factory=dict)
    _turns: int = 0  # those under way included
    _idle_requests: int = 0
    _limit: str | None = None  # the one that the agent has met, since its last turn
    _silence: asyncio.Timeout | None = None  # while the agent runs
    _fatal: BaseException | None = None  # the sampler's, which ends the run

    def __post_init__(self) -> None:
        self._reader = ConversationReader("developer" in str(self.env.chat.encoder.tokenizer.chat_template))

    async def play(self) -> Episode:
        env, what = self.env, f"env.agent={self.env.config.agent}"
        reward, failed, reason = None, None, None  # a reason means that the agent was cut short
        try:
            async with asyncio.timeout(env.config.episode_timeout_seconds) as deadline:
                reward = await self._run(what)
        except CodeFailed as error:
            failed = error
        except TimeoutError:
            if deadline.expired():
                reason = "episode_timeout_seconds"
                self.faults.append(env.overtime())
            elif self._idle_requests > MAX_IDLE_REQUESTS:
                reason = self._limit or "max_rollout_turns"
            else:
                failed = CodeFailed(what, timed_out(env.config.timeout_seconds, "neither returned nor sent a request"))
        if self._fatal:
            raise self._fatal

        score, replies = Score(), self.transcript.replies
        env.scores_itself |= reward is not None
        if failed and failed.stop_reason != "error" and replies:
            reason = failed.stop_reason
            self.faults.append(failed.failure)
        elif failed and self._limit and replies:  # most likely it has raised what the limit made its client raise
            reason = self._limit
            if not any(status in failed.failure.cause for status in ("400", "413")):
                self.faults.append(failed.failure)
        elif failed:
            reason, score = failed.stop_reason, Score(failures=[failed.failure])
        elif not replies:
            score = Score(failures=[Failure(f"{what} ended without a turn of the model", "no turn")])
        elif reward is not None:
            score = env.own_score(reward)
        elif not reason and env.config.reward is None and env.config.functions and self.problem.answer is None:
            # Only the math grader is left to score the episode, and it needs an answer.
            score = Score(failures=[Failure(f"{what} returned no reward, and env.reward is not set", "no reward")])

        calls = sum(len(reply.message.get("tool_calls", ())) for reply in replies)
        malformed = sum(reply.malformed is not None for reply in replies)
        counts, needs_rewards = (len(replies), calls + malformed, malformed), not (score.parts or score.failures)
        prompt = self.problem.prompt or self.log[: self.opening] or ""
        interaction = Interaction(
            prompt, self.log, self.opening, *counts, tuple(self.faults), needs_rewards, bool(reason)
        )
        cut_off = replies[-1].turn.stop_reason if replies and replies[-1].turn.stop_reason in LENGTH_LIMITS else None
        episode = self.transcript.episode(reason or self._limit or cut_off or "finished")
        return replace(episode, score=score, interaction=interaction)

    async def _run(self, what: str) -> float | None:
        env, row = self.env, self.problem.row.columns
        try:
            async with env.processes.start() as process, asyncio.timeout(env.config.timeout_seconds) as self._silence:
                await process.ask(what, None, "begin", 0, self.transcript.complete.seed, {}, 0)
                with env.endpoint.serving(self) as key:
                    return await process.ask(what, None, "run_agent", env.endpoint.url, key, row)
        finally:
            self._silence = None
            for task in self._under_way:  # a turn that nobody has read is not trained on
                task.cancel()

    async def answer(self, request: ChatRequest, digest: bytes, is_retry: bool) -> Sequence[Reply]:
        """A request is sampled anew, unless it repeats one whose reply never arrived."""
        if undelivered := self._undelivered.get(digest):
            task = undelivered.pop(0)
            self._idle_requests += 1
        elif is_retry and digest in self._latest:  # the reply was lost on its way
            task = self._latest[digest]
            self._idle_requests += 1
        else:
            task = self._latest[digest] = self._start(request)
            self._under_way.add(task)
            task.add_done_callback(self._on_answer)
            self._idle_requests, self._limit = 0, None
        self._set_deadline()
        try:
            await asyncio.wait([task])
        except asyncio.CancelledError:
            self._undelivered.setdefault(digest, []).append(task)
            raise
        if task.cancelled():
            raise ApiError(401, *WRONG_KEY)
        if task.exception():
            raise ApiError(500, "The generator has failed, and the run ends.")
        return task.result()

    def refused(self, error: ApiError) -> None:
        self._idle_requests += 1
        if limit := _LIMITS.get(str(error.code)):
            self._limit = limit
        elif error.status == 400:  # an agent may hide it
            self.faults.append(Failure(f"The endpoint refused a request of env.agent ({error})", f"400 {error.code}"))
            if error.code == "chat_template":  # the model may have caused it, so an episode that it ends is scored
                self._limit = "error"
        self._set_deadline()

    def _start(self, request: ChatRequest) -> _Answer:
        chat, count = self.env.chat, request.n or 1
        if self._turns + count > self.env.max_turns:
            message = f"The episode has had its {self.env.max_turns} turns."
            if self._turns < self.env.max_turns:
                message = f"n={count} is more than the episode has left of its {self.env.max_turns} turns."
                self.faults.append(Failure(f"The endpoint refused a request of env.agent ({message})", "n"))
            raise ApiError(400, message, "max_rollout_turns")
        conversation = self._reader.read(request)
        try:
            prompt = self.transcript.prompt(conversation)
        except ContextFull:
            message = (
                f"This model's maximum context length is {chat.turns.max_length} tokens, and the messages fill it."
            )
            raise ApiError(400, message, "context_length_exceeded", "messages") from None
        except UserError as error:
            raise ApiError(400, str(error), "chat_template", "messages") from None
        tools = None if request.tool_choice == "none" else conversation.tools
        if tools and not chat.parser.name:
            raise ApiError(400, NO_PARSER, "no_tool_parser", "tools")
        self._turns += count
        return asyncio.create_task(self._sample(request, conversation.messages, prompt, tools))

    async def _sample(
        self, request: ChatRequest, messages: Messages, prompt: Prompt, tools: Tools | None
    ) -> list[Reply]:
        most = request.max_completion_tokens or request.max_tokens

        async def choice() -> Reply:
            reply = await self.transcript.reply(prompt, tools, most, scrubbed(request.stop))
            self._log(messages, reply)
            return reply

        return await asyncio.gather(*(choice() for _ in range(request.n or 1)))

    def _log(self, messages: Messages, reply: Reply) -> None:
        """Add the reply to the log, after those of its prompt's messages that the log lacks."""
        entry = self._recently_logged.find(messages)
        node = entry.value if entry else self._logged
        for message in scrubbed(messages[len(entry.messages) if entry else 0 :]):
            # An agent may send a reply back without its reasoning, and it is still that reply.
            key = None if message["role"] == "assistant" else (message["role"], message["content"])
            if key not in node:
                self.log.append(message)
            node = node.setdefault(key, {})
        self._recently_logged.add(messages, node, entry)
        node.setdefault(None, {})
        self.log.append(reply.message)
        self.opening = self.opening or len(messages)

    def _on_answer(self, task: _Answer) -> None:
        self._under_way.discard(task)
        if not task.cancelled():
            self._fatal = self._fatal or task.exception()
            self._set_deadline()

    def _set_deadline(self) -> None:
        """The time that an agent waits for the model does not count against it."""
        if self._silence and not self._silence.expired():
            now = asyncio.get_running_loop().time()
            if self._fatal or self._idle_requests > MAX_IDLE_REQUESTS:
                self._silence.reschedule(now)
            else:
                self._silence.reschedule(None if self._under_way else now + self.env.config.timeout_seconds)

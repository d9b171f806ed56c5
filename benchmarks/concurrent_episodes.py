"""The turns a second that one driver sustains, with 64 to 1,024 concurrent episodes.

uv run benchmarks/concurrent_episodes.py [--cluster]

The model is a script that answers at once, and calls a tool in every turn but the last. Each level plays the same
episodes, each in a process of its own. With --cluster, they run on a Ray cluster of two nodes on this machine.
The levels take turns for several rounds, and each ratio compares a level with the first one of the same round.

The first rate is by the clock, so it includes the episodes' processes, which share this machine's cores. The second is
by the CPU time of the driver's process: the rate that the driver alone would allow.

Two cores cannot render enough turns to keep a cluster's driver busy. So with --cluster, the program `tokens` has hosts
that ask for turns without a process or a chat template.
"""

# ruff: noqa: E402

import argparse
import os
import pickle
import secrets
import sys
import tempfile
import time
from collections.abc import Collection, Mapping
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any
from unittest.mock import patch

from nemo_rl.compat.hidden_imports import hide_unneeded

hide_unneeded()
sys.path.insert(0, str(Path(__file__).parents[1]))

import numpy as np
from transformers.utils.logging import disable_progress_bar

from nemo_rl.data.problems import Problem
from nemo_rl.envs.cluster import link
from nemo_rl.envs.cluster.host import EpisodeHost
from nemo_rl.generation.protocol import Completion, Request
from nemo_rl.rollouts.episode import Episode, Interaction
from nemo_rl.rollouts.runner import TokenCompleter
from nemo_rl.rollouts.scores import Score
from tests.support import cluster, scripted, tool_model

CODE = Path(__file__).with_name("long_episodes.py")
PROGRAMS = {"tools": {"env.tools": f"{CODE}:look"}, "agent": {"env.agent": f"{CODE}:agent"}}
PROGRAMS["tokens"] = PROGRAMS["tools"]
GROUP_SIZE = 8


class InstantEngine:
    """Answers each request at once, and counts how many episodes are between their first turn and their last."""

    def __init__(self, tokenizer: Any, group_size: int, turns: int) -> None:
        self.size = group_size
        texts = [scripted.call("look", page=1)] * (turns - 1) + ["3"]
        self._completions = [_completion([*tokenizer.encode(text), 0]) for text in texts]
        self._under_way = 0
        self.most_under_way = 0

    def generate(self, requests: Mapping[int, Request]) -> dict[int, Completion]:
        turns = {request_id: request.index // self.size for request_id, request in requests.items()}
        self._under_way += sum(turn == 0 for turn in turns.values())
        self.most_under_way = max(self.most_under_way, self._under_way)
        self._under_way -= sum(turn == len(self._completions) - 1 for turn in turns.values())
        return {request_id: self._completions[turn] for request_id, turn in turns.items()}

    def release(self, seeds: Collection[int]) -> None:
        """It keeps nothing."""


def _completion(tokens: list[int]) -> Completion:
    zeros = np.zeros(len(tokens), np.float32)
    return Completion(np.array(tokens, np.int32), zeros, zeros.astype(np.int32), "stop_token")


class TokenEnvironment:
    """Plays an episode that is nothing but its turns, each with 200 more tokens of prompt."""

    def __init__(self, turns: int) -> None:
        self._turns = turns

    async def play(self, problem: Problem, complete: TokenCompleter) -> Episode:
        episode, prompt = Episode(), np.zeros(0, np.int32)
        for _ in range(self._turns):
            prompt = np.concatenate([prompt, np.ones(200, np.int32)])
            completion = await complete(prompt, 100, is_last=False)
            episode = episode.with_turn(prompt, completion)
            prompt = np.concatenate([prompt, completion.tokens])
        interaction = Interaction("", [], opening=0, turns=self._turns, needs_rewards=False)
        return replace(episode, score=Score(1.0), interaction=interaction)


class TokenHost(EpisodeHost):
    """A real episode host, with a `TokenEnvironment` in place of the one that it builds."""

    def start(self, pickled_setup: bytes) -> Any:
        result = super().start(pickled_setup)
        environment: Any = TokenEnvironment(pickle.loads(pickled_setup).specs[0].max_turns)
        self._environments = [environment]
        return result


def measure(folder: str, program: str, level: int, arguments: argparse.Namespace) -> tuple[float, float, int]:
    """Return the turns a second by the clock and by the driver's CPU time, and the most episodes that ran at once."""
    config = {
        **PROGRAMS[program],
        "env.max_concurrent_episodes": level,
        "env.on_other_nodes": arguments.cluster,
        "env.timeout_seconds": 600,
        "grpo.max_rollout_turns": arguments.turns,
        "policy.max_total_sequence_length": 2**18,
    }
    make_engine = partial(InstantEngine, turns=arguments.turns)
    # The nodes cannot import `__main__`, so they get the class from this file as a module.
    host = import_module("benchmarks.concurrent_episodes").TokenHost if program == "tokens" else EpisodeHost
    with (
        patch.object(link, "EpisodeHost", host),
        scripted.player(folder, config, size=GROUP_SIZE, make_engine=make_engine) as play,
    ):

        def run(episodes: int) -> list[Any]:
            problems = [play.task.problems.train[0]] * (episodes // GROUP_SIZE)
            return play.runner.collect(scripted.requests(problems, (0,), GROUP_SIZE, play.task.sampling))

        run(32)  # which warms up
        start, cpu_start = time.perf_counter(), time.process_time()
        groups = run(arguments.episodes)
        seconds, cpu_seconds = time.perf_counter() - start, time.process_time() - cpu_start
    for episode in (episode for group in groups for episode in group.episodes):
        if (episode.interaction.turns, len(episode.branches), episode.reward) != (arguments.turns, 1, 1):
            raise RuntimeError(f"an episode ended early, forked or failed: {episode.stop_reason}, {episode.score}")
    turns = arguments.episodes * arguments.turns
    return turns / seconds, turns / cpu_seconds, play.engine.most_under_way


def report(program: str, levels: list[int], results: np.ndarray) -> None:
    """Print the medians over the rounds. `results` has what `measure` returned, for each round and level."""
    ratios = results / results[:, :1]
    for place, level in enumerate(levels):
        print(f"{program}, {level:,} episodes (at most {results[:, place, 2].max():,.0f} were talking):", flush=True)
        for column, clock in enumerate(["by the clock", "by the driver's CPU time"]):
            rate, ratio = np.median(results[:, place, column]), ratios[:, place, column]
            spread = f"{np.median(ratio):.2f}x, {ratio.min():.2f} to {ratio.max():.2f}"
            print(f"  {rate:,.0f} turns a second {clock} ({spread})", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--cluster", action="store_true")
    parser.add_argument("--levels", type=int, nargs="+", default=[64, 1024])
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--programs", choices=PROGRAMS, nargs="+", default=["tools", "agent"])
    parser.add_argument("--episodes", type=int, default=2048)
    parser.add_argument("--turns", type=int, default=8)
    arguments = parser.parse_args()
    if "tokens" in arguments.programs and not arguments.cluster:
        parser.error("the program tokens needs --cluster")
    disable_progress_bar()
    with ExitStack() as stack:
        folder = stack.enter_context(tempfile.TemporaryDirectory())
        model = tool_model.save_model(Path(folder, "model"), positions=2**18)
        if arguments.cluster:
            os.environ["RAY_AUTH_TOKEN"] = secrets.token_hex(16)
            stack.enter_context(cluster.joined(stack.enter_context(cluster.two_nodes(Path(folder)))))
        for program in arguments.programs:
            rounds = [
                [measure(model, program, level, arguments) for level in arguments.levels]
                for _ in range(arguments.rounds)
            ]
            report(program, arguments.levels, np.array(rounds))


if __name__ == "__main__":
    main()

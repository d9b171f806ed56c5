"""An update on recorded episodes: as a tree, as one sample per episode, and as one sample per turn.

uv run benchmarks/episodes.py airline.jsonl

Each line of the file has a `task_id`, a `reward` and OpenAI's `messages`, as tau-bench's episodes do. A round takes
the runs of one task as a group. The model is small and random. All three ways are packed, have the same targets, and
must agree on the loss and the gradient's norm; only the tree shares prefixes.
"""

import argparse
import json
import math
import tempfile
import time
from itertools import groupby
from operator import itemgetter
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np
import torch
from transformers import AutoConfig, AutoModelForCausalLM
from transformers.utils.logging import disable_progress_bar

from nemo_rl.algorithms.loss_config import LossConfig
from nemo_rl.algorithms.losses import ClippedLoss
from nemo_rl.batch import Batch, with_weights
from nemo_rl.chat.config import TokenizerConfig
from nemo_rl.chat.conversation import encode_answers
from nemo_rl.chat.messages import Conversation, read_turns
from nemo_rl.chat.tokenizer import Encoder, load_tokenizer
from nemo_rl.client.config import DEFAULT_MODEL
from nemo_rl.compat.hidden_imports import hide_unneeded
from nemo_rl.data.rows import Row
from nemo_rl.generation.protocol import Completion
from nemo_rl.nn.sampling import Sampling
from nemo_rl.policy.backends import build_worker
from nemo_rl.policy.config import PolicyConfig
from nemo_rl.policy.driver import Policy
from nemo_rl.rollouts.episode import Episode, to_batch
from nemo_rl.runtime.local import LocalGroup

TEMPLATE = Path(__file__).parents[1] / "examples" / "tool_task" / "template.jinja"
WIDTHS = {"hidden_size": 256, "intermediate_size": 768, "head_dim": 64, "max_position_embeddings": 16_384}
SHAPES = {
    # The head has 9% of the weights, as in a model of 8B, and attention is narrow. Token ids wrap around.
    "scaled": {"num_hidden_layers": 2, "vocab_size": 512, "num_attention_heads": 1, "num_key_value_heads": 1},
    # The head has 80% of them, and attention costs twice as much as the rest of a layer.
    "plain": {"num_hidden_layers": 4, "vocab_size": 49_152, "num_attention_heads": 4, "num_key_value_heads": 2},
}

type Turn = tuple[Any, Completion]  # its prompt, and its tokens


def turns_of(encoder: Encoder, record: dict[str, Any], vocabulary: int) -> list[Turn]:
    """Tokenise a recorded episode, and split it at the assistant's turns."""
    encoded = encode_answers(encoder, Conversation(read_turns(Row(record, "a line"), "messages", "user")), "a line")
    tokens = np.array(encoded.ids, np.int32) % vocabulary
    turns = []
    for is_target, members in groupby(range(len(tokens)), lambda index: encoded.weights[index] > 0):
        positions = list(members)
        if is_target:
            zeros = np.zeros(len(positions), np.float32)
            completion = Completion(tokens[positions], zeros, zeros.astype(np.int32), "stop_token")
            turns.append((tokens[: positions[0]], completion))
    return turns


def episode_of(turns: list[Turn], advantage: float) -> Episode:
    episode = Episode(advantage=advantage)
    for turn in turns:
        episode = episode.with_turn(*turn)
    return episode


def update(workers: LocalGroup, config: PolicyConfig, batch: Batch) -> tuple[float, float, float]:
    """Seconds, loss and the gradient's norm."""
    policy, start = Policy(workers, config), time.perf_counter()
    loss = policy.forward_backward(with_weights(batch, "token_mean"), Sampling(), ClippedLoss(LossConfig())).loss
    norm = policy.step().grad_norm
    return time.perf_counter() - start, loss, norm


def measure(folder: str, encoder: Encoder, groups: list[list[dict[str, Any]]], vocabulary: int) -> None:
    def config(share: bool) -> PolicyConfig:
        settings = {"max_total_sequence_length": 16_384, "sequence_packing": {"share_prefixes": share}}
        return PolicyConfig.model_validate({"model_name": folder, "optimizer": {"kwargs": {"lr": 0.0}}, **settings})

    workers = LocalGroup(build_worker(config(True)))
    rounds = []  # the seconds of each of the three ways
    for number, group in enumerate([groups[0][:1], *groups]):
        # Recorded rewards are often all alike, which would leave nothing to compute.
        episodes = [(turns_of(encoder, record, vocabulary), (-1.0) ** index) for index, record in enumerate(group)]
        whole = to_batch([episode_of(turns, advantage) for turns, advantage in episodes])
        apart = to_batch([episode_of([turn], advantage) for turns, advantage in episodes for turn in turns])
        ways = [(config(True), whole), (config(False), whole), (config(False), apart)]
        if number == 0:  # the first round warms up
            update(workers, *ways[0])
            continue
        seconds, losses, norms = zip(*(update(workers, *way) for way in ways), strict=True)
        if not all(math.isclose(min(values), max(values), rel_tol=1e-3) for values in (losses, norms)):
            raise RuntimeError(f"the losses are {losses}, and the gradients' norms {norms}")
        rounds.append(seconds)
        times = ", ".join(f"{duration:.1f} s" for duration in seconds)
        print(
            f"task {group[0]['task_id']}: {len(apart)} turns, {len(whole.tokens):,} tokens by episode and "
            f"{len(apart.tokens):,} by turn; {times}; loss {losses[0]:.6f}",
            flush=True,
        )
    for way, name in enumerate(("episode", "turn"), 1):
        ratios = [durations[way] / durations[0] for durations in rounds]
        total = np.sum(rounds, 0)
        print(
            f"The tree against one sample per {name}: {total[way] / total[0]:.2f}x in all; by task a median of "
            f"{median(ratios):.2f}x ({min(ratios):.2f} to {max(ratios):.2f})"
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("episodes", type=Path)
    parser.add_argument("--tasks", type=int, default=10, help="how many of the file's first tasks")
    parser.add_argument("--shape", choices=SHAPES, default="scaled")
    arguments = parser.parse_args()
    disable_progress_bar()
    hide_unneeded()
    records = sorted(map(json.loads, arguments.episodes.read_bytes().splitlines()), key=itemgetter("task_id"))
    groups = [list(group) for _, group in groupby(records, itemgetter("task_id"))][: arguments.tasks]
    encoder = Encoder(load_tokenizer(TokenizerConfig(chat_template=str(TEMPLATE)), DEFAULT_MODEL))
    with tempfile.TemporaryDirectory() as folder:
        torch.manual_seed(0)
        model = AutoConfig.for_model("llama", **WIDTHS, **SHAPES[arguments.shape], tie_word_embeddings=True)
        AutoModelForCausalLM.from_config(model).save_pretrained(folder)
        measure(folder, encoder, groups, model.vocab_size)


if __name__ == "__main__":
    main()

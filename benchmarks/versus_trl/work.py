"""What both sides are given, and how a run of either is measured."""

import ctypes
import gc
import json
import pkgutil
import random
import re
from dataclasses import dataclass
from itertools import batched
from pathlib import Path
from typing import Any

import datasets
import torch

SOLVERS = ("6b_finetuning", "6b_verification", "175b_finetuning", "175b_verification")
ON_GPU = torch.cuda.is_available()


@dataclass(frozen=True)
class Step:
    """One optimizer step's sequences. With rewards it is one of GRPO, whose groups are runs of `group_size`."""

    prompts: list[list[int]]
    completions: list[list[int]]
    rewards: list[float] | None = None
    group_size: int = 1


# A row of a preference pair, with `prompt`, `chosen` and `rejected` as messages.
type Pair = dict[str, list[dict[str, str]]]


@dataclass(frozen=True)
class Result:
    seconds: float
    peak_mib: float
    loss: float | None = None
    grad_norm: float | None = None
    flops: float | None = None  # that a whole step needs; see `limit.py`
    square_product_rate: float = 0.0  # in FLOP/s, just after the whole steps


@dataclass(frozen=True)
class WholeStep:
    """A GRPO job whose whole steps are timed, as overrides of our default job."""

    title: str
    overrides: tuple[str, ...] = ()
    data: str | None = None  # a file of GSM8K's rows; None means the default task
    has_images: bool = False  # if so, `data` has the rows of examples/count_shapes

    @classmethod
    def on_gsm8k(cls, data: str) -> "WholeStep":
        overrides = (
            f"data.train.data_path={data}",
            "grpo.num_prompts_per_step=2",
            "policy.generation.max_new_tokens=128",
            f"env.reward=[math,'{Path(__file__).with_name('tie_breaker.py')}:tie_breaker']",
        )
        return cls("Whole GRPO step, GSM8K, 2 x 8 completions of up to 128 tokens", overrides, data)

    @classmethod
    def on_shapes(cls, data: str) -> "WholeStep":
        """No image comes twice in a run, so none is found in a cache."""
        overrides = (
            f"data.train.data_path={data}",
            "grpo.num_prompts_per_step=2",
            "policy.generation.max_new_tokens=16",
            "policy.optimizer.kwargs.lr=1e-6",
            "policy.processor_kwargs.do_image_splitting=false",
            f"env.reward=[math,'{Path(__file__).with_name('tie_breaker.py')}:tie_breaker']",
        )
        return cls("Whole GRPO step, images, 2 x 8 completions of up to 16 tokens", overrides, data, has_images=True)


def read(source: str) -> Any:
    """A JSON Lines file, or the training split of a hub id, as `id` or `id:subset`."""
    if Path(source).is_file():
        return datasets.load_dataset("json", data_files=source, split="train")
    name, _, subset = source.partition(":")
    return datasets.load_dataset(name, subset or None, split="train")


class Steps:
    """The steps of each round, from the first rows of the data. Every round has other rows."""

    def __init__(self, tokenizer: Any, problems: Any, solutions: Any, rounds: int) -> None:
        self._tokenizer, self._problems, self._solutions, self._rounds = tokenizer, problems, solutions, rounds

    def sft(self) -> list[Step]:
        return [
            Step([self._prompt(row["question"]) for row in rows], [self._reply(row["answer"]) for row in rows])
            for rows in self._batches(self._problems, 8)
        ]

    def group_of_eight(self, examples: int) -> list[Step]:
        """A question with its four solutions and the next one's. Rewards alternate, so no advantage is zero."""
        shown = "".join(f"{row['question']}\n{row['answer']}\n\n" for row in self._problems.select(range(examples)))
        return [
            Step(
                [self._prompt(shown + rows[0]["question"])] * 8,
                [self._reply(row[solver]["solution"]) for row in rows for solver in SOLVERS],
                [1.0, 0.0] * 4,
                group_size=8,
            )
            for rows in self._batches(self._solutions, 2)
        ]

    def groups_of_four(self) -> list[Step]:
        """Four questions, each with its own solutions and their true rewards."""
        return [
            Step(
                [self._prompt(row["question"]) for row in rows for _ in SOLVERS],
                [self._reply(row[solver]["solution"]) for row in rows for solver in SOLVERS],
                [float(row[solver]["is_correct"]) for row in rows for solver in SOLVERS],
                group_size=4,
            )
            for rows in self._batches(self._solutions, 4)
        ]

    def _batches(self, data: Any, size: int) -> list[tuple[Any, ...]]:
        return list(batched(data.select(range(size * self._rounds)), size))

    def _prompt(self, text: str) -> list[int]:
        messages = [{"role": "user", "content": text}]
        return self._tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=False)

    def _reply(self, text: str) -> list[int]:
        return [*self._tokenizer.encode(text, add_special_tokens=False), self._tokenizer.eos_token_id]


def pair_steps(path: str, rounds: int, tokenizer: Any, longest: float) -> list[list[Pair]]:
    """Four pairs for each round, from a ShareGPT file in a shuffled order. No side has more than `longest` tokens."""
    roles, rows = {"human": "user", "gpt": "assistant", "system": "system"}, json.loads(Path(path).read_bytes())
    pairs = []
    for row in random.Random(0).sample(rows, len(rows)):
        turns = {"prompt": row["conversations"], "chosen": [row["chosen"]], "rejected": [row["rejected"]]}
        pair = {
            key: [{"role": roles[t["from"]], "content": t["value"]} for t in messages]
            for key, messages in turns.items()
        }
        sides = [pair["prompt"] + pair["chosen"], pair["prompt"] + pair["rejected"]]
        if max(map(len, tokenizer.apply_chat_template(sides, return_dict=False))) <= longest:
            pairs.append(pair)
    return list(map(list, batched(pairs[: 4 * rounds], 4)))


def reset_peak() -> None:
    gc.collect()
    if ON_GPU:
        torch.cuda.reset_peak_memory_stats()
    else:
        ctypes.CDLL("libc.so.6").malloc_trim(0)  # or what an earlier run has freed would count
        Path("/proc/self/clear_refs").write_text("5")


def peak_mib() -> float:
    """Since `reset_peak`: of the GPU's tensors, or else this process's resident memory."""
    if ON_GPU:
        return torch.cuda.max_memory_allocated() / 2**20
    return int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0]) / 1024


def call(name: str, /, *args: Any, **settings: Any) -> Result:
    """By name, so that neither side's process imports the other side."""
    return pkgutil.resolve_name(name)(*args, **settings)

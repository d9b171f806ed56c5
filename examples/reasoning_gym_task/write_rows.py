"""Write rows for training and validation from a reasoning-gym task. No question occurs twice.

docs/how-to/train-on-reasoning-gym.md has the commands.
"""

import argparse
import json
import math
import sys
from collections import Counter
from pathlib import Path
from typing import Any

import numpy as np
import reasoning_gym  # type: ignore[import-not-found]

type Entry = dict[str, Any]  # as the library makes it: a question, an answer and metadata

SYSTEM_PROMPT = "Reply with the answer alone."
DRAWS_PER_QUESTION = 20  # a task that repeats itself more often than this has too few questions
# In reasoning-gym 0.1.25, the scorers of these tasks pass the model's answer to `eval`, directly or through SymPy.
TASKS_THAT_RUN_ANSWERS = {
    *("binary_matrix", "countdown", "intermediate_integration", "n_queens", "polynomial_multiplication"),
    *("puzzle24", "simple_integration", "spiral_matrix", "string_insertion"),
}


def draw_entries(task: str, settings: dict[str, Any], count: int, seed: int) -> list[Entry]:
    """Draw `count` entries with different questions.

    All splits come from this one draw. The library seeds entry `i` with `seed + i`, so a second data set with the next
    seed would repeat the first.
    """
    entries: dict[str, Entry] = {}
    for entry in reasoning_gym.create_dataset(task, size=DRAWS_PER_QUESTION * count, seed=seed, **settings):
        entries.setdefault(entry["question"], entry)
        if len(entries) == count:
            return list(entries.values())
    raise ValueError(f"found {len(entries)} different questions of {count}. Ask for fewer, or widen --settings")


def make_row(task: str, settings: dict[str, Any], entry: Entry, solved_examples: list[Entry]) -> dict[str, Any]:
    prompt = [{"role": "system", "content": SYSTEM_PROMPT}]
    for example in solved_examples:
        if example["answer"] is None:
            raise ValueError("it has no reference answers to show. Set --solved-examples 0")
        prompt.append({"role": "user", "content": example["question"]})
        prompt.append({"role": "assistant", "content": str(example["answer"])})
    prompt.append({"role": "user", "content": entry["question"]})
    # The entry is a Python literal, because JSON has no tuples, and some scorers tell them from lists.
    return {"prompt": prompt, "task": task, "settings": json.dumps(settings), "entry": repr(as_literal(entry))}


def as_literal(value: Any) -> Any:
    """Replace whatever `ast.literal_eval` could not read back, such as a date or a fraction, with its text."""
    if isinstance(value, np.generic | np.ndarray):
        value = value.tolist()
    if isinstance(value, dict):
        return {as_literal(key): as_literal(item) for key, item in value.items()}
    if type(value) in (list, tuple, set):
        return type(value)(map(as_literal, value))
    is_literal = value is None or type(value) in (str, int, bool) or (type(value) is float and math.isfinite(value))
    return value if is_literal else str(value)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("task", help="the task's name in reasoning-gym, such as chain_sum")
    parser.add_argument("--settings", type=json.loads, default={}, help="fields of the task's config, as JSON")
    parser.add_argument("--train", type=int, default=1000, help="the number of training rows")
    parser.add_argument("--validation", type=int, default=200, help="the number of validation rows")
    parser.add_argument("--solved-examples", type=int, default=0, help="how many solved questions open each prompt")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--folder", type=Path, default=Path("results/reasoning_gym_task"))
    parser.add_argument("--allow-eval", action="store_true", help="accept a scorer that runs answers as Python")
    arguments = parser.parse_args()
    if min(arguments.train, arguments.validation) < 1 or arguments.solved_examples < 0:
        parser.error("--train and --validation must be at least 1, and --solved-examples at least 0")
    if arguments.task in TASKS_THAT_RUN_ANSWERS and not arguments.allow_eval:
        parser.error(
            f"the scorer of {arguments.task} runs the model's answer as Python, with no sandbox. Choose another task, "
            "or train in a container and pass --allow-eval"
        )
    return arguments


def main() -> None:
    arguments = parse_arguments()
    task, settings = arguments.task, arguments.settings
    held_out = arguments.solved_examples + arguments.validation
    try:
        entries = draw_entries(task, settings, held_out + arguments.train, arguments.seed)
        solved_examples = entries[: arguments.solved_examples]
        splits = {"validation": entries[arguments.solved_examples : held_out], "train": entries[held_out:]}
        rows = {name: [make_row(task, settings, entry, solved_examples) for entry in splits[name]] for name in splits}
    except (AssertionError, TypeError, ValueError) as error:  # the library checks settings with `assert`
        sys.exit(f"Cannot write rows of {task}: {error}")

    arguments.folder.mkdir(parents=True, exist_ok=True)
    for name in rows:
        (arguments.folder / f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows[name]))
    print(f"Wrote train.jsonl and validation.jsonl in {arguments.folder}.")
    answers = Counter(str(entry["answer"]) for entry in splits["validation"] if entry["answer"] is not None)
    for answer, count in answers.most_common(1):
        print(f"The most common validation answer, {answer!r:.60}, has {count / arguments.validation:.1%} of the rows.")


if __name__ == "__main__":
    main()

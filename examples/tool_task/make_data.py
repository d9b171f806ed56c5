"""Write the rows of the tool task into results/tool_task. From the top of the clone:

uv run examples/tool_task/make_data.py

The rows for SFT call a tool at random, so they teach only how to call one. Which one a problem needs is left to
GRPO. No two rows have the same numbers, and those for validation are about other things.
"""

import json
import random
from pathlib import Path
from typing import Any

from tools import TOOLS, add, multiply, subtract
from transformers.utils import get_json_schema

FOLDER = Path("results/tool_task")
STORIES = {
    "A shop has {a} {things} and gets {b} more. How many does it have now?": add,
    "There are {a} red {things} and {b} blue ones. How many are there?": add,
    "A shop has {a} {things} and sells {b}. How many does it have now?": subtract,
    "Of {a} {things}, {b} are lost. How many are left?": subtract,
    "A shop has {a} boxes with {b} {things} each. How many {things} does it have?": multiply,
    "A factory makes {a} {things} a day for {b} days. How many is that?": multiply,
}
THINGS = {"train": ["pens", "cups", "hats", "keys", "bags", "toys"], "validation": ["lamps", "coins", "balls"]}


def problem(a: int, b: int, things: list[str]) -> dict[str, Any]:
    story, tool = random.choice(list(STORIES.items()))
    return {"prompt": story.format(a=a, b=b, things=random.choice(things)), "answer": tool(a, b)}


def demonstration(a: int, b: int) -> dict[str, Any]:
    tool = random.choice(TOOLS)
    call = {"type": "function", "function": {"name": tool.__name__, "arguments": {"a": a, "b": b}}}
    messages = [
        {"role": "user", "content": problem(a, b, THINGS["train"])["prompt"]},
        {"role": "assistant", "content": "", "tool_calls": [call]},
        {"role": "tool", "content": str(tool(a, b))},
        {"role": "assistant", "content": str(tool(a, b))},
    ]
    return {"messages": messages, "tools": [get_json_schema(tool) for tool in TOOLS]}


if __name__ == "__main__":
    random.seed(0)
    numbers = iter(random.sample([(a, b) for a in range(100, 1000) for b in range(11, 100)], 1000))
    files = {
        "sft": [demonstration(*next(numbers)) for _ in range(120)],
        "train": [problem(*next(numbers), THINGS["train"]) for _ in range(600)],
        "validation": [problem(*next(numbers), THINGS["validation"]) for _ in range(96)],
    }
    FOLDER.mkdir(parents=True, exist_ok=True)
    for name, rows in files.items():
        (FOLDER / f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    print(f"Wrote {', '.join(f'{name}.jsonl' for name in files)} in {FOLDER}.")

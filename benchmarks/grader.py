"""Check the math grader against GSM8K: `uv run benchmarks/grader.py model_solutions.jsonl test.jsonl`.

A line with a `ground_truth` has, under each model's name, a `solution` with its `is_correct`, the label to match.
A line with an `answer` has a worked solution, which must be right against itself and against its number.
"""

import argparse
import sys
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from nemo_rl.data.files import read_file
from nemo_rl.envs.math import is_correct


def cases(columns: Mapping[str, Any]) -> Iterator[tuple[str, str, str, bool]]:
    """The name, response, gold answer and label of each check that a row gives."""
    solution = columns.get("answer")
    if solution:
        yield "against itself", solution, solution, True
        yield "against its number", solution, solution.rpartition("####")[2].strip(), True
    for model, sample in columns.items():
        if isinstance(sample, dict):
            yield model, sample["solution"], columns["ground_truth"], sample["is_correct"]


def disagreements(path: Path) -> int:
    """Print each case of a file in which the grader and the label differ, and return their number."""
    total = agreed = 0
    for row in read_file(path):
        for name, response, answer, label in cases(row.columns):
            total += 1
            if is_correct(response, answer) == label:
                agreed += 1
            else:
                print(f"{row.origin}, {name}: the label is {label}")
    print(f"{path.name}: the grader agrees with {agreed:,} of {total:,} labels.")
    return total - agreed


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("paths", nargs="+", type=Path)
    return int(sum(map(disagreements, parser.parse_args().paths)) > 0)


if __name__ == "__main__":
    sys.exit(main())

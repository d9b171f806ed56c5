"""Compare the math grader with GSM8K's own labels: `uv run benchmarks/grader.py model_solutions.jsonl`.

Each line has a `ground_truth` and, under each model's name, a `solution` with its `is_correct`.
"""

import argparse
import sys
from pathlib import Path

from nemo_rl.data.files import read_file
from nemo_rl.envs.math import is_correct


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("path")
    total = agreed = 0
    for row in read_file(Path(parser.parse_args().path)):
        for model, sample in row.columns.items():
            if isinstance(sample, dict):
                total += 1
                if is_correct(sample["solution"], row.columns["ground_truth"]) == sample["is_correct"]:
                    agreed += 1
                else:
                    print(f"{row.origin}, {model}: the label is {sample['is_correct']}")
    print(f"The grader agrees with {agreed:,} of {total:,} labels.")
    return int(agreed < total)


if __name__ == "__main__":
    sys.exit(main())

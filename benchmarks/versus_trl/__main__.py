"""Time this project and TRL side by side, on the same model, data, precision, threads and optimizer.

uv run --group benchmark benchmarks/versus_trl --data train.jsonl --solutions model_solutions.jsonl
uv run --group benchmark benchmarks/versus_trl --only dpo short-dpo --pairs pairs.json
uv run --group benchmark benchmarks/versus_trl --only images --model HuggingFaceTB/SmolVLM-256M-Instruct --steps 2

Each side has a process of its own, and they take turns. In the updates the rate is 0, which takes the same work and
keeps both models the same, so that every run's loss and gradient norm can be checked against the other side's.
"""

import argparse
import math
import multiprocessing
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

from report import OTHER_CHECKOUT, Table, plot, show
from transformers import AutoTokenizer
from work import ON_GPU, Result, Step, Steps, WholeStep, call, pair_steps, read

from nemo_rl.runtime.config import CPU_SETTINGS

WORKLOADS = ("sft", "group", "few-shot", "gains", "step", "gsm8k")
DPO = {"dpo": ("DPO, 4 pairs", math.inf), "short-dpo": ("DPO, 4 pairs of up to 512 tokens a side", 512)}
UNPACKED = {"sequence_packing": {"enabled": False}}
GAINS: dict[str, dict[str, Any]] = {
    "padded": {"skip": False, "dynamic_batching": {"enabled": False}, **UNPACKED},
    "dynamic": {"skip": False, **UNPACKED},
    "packed": {"skip": False, "sequence_packing": {"share_prefixes": False}},
    "shared prefixes": {"skip": False},
    "zero gradients skipped": {},
}
SHAPES_SCRIPT = Path(__file__).parents[2] / "examples/count_shapes/draw_shapes.py"
SHORT_SECONDS = 20
TOLERANCE = 5e-2 if ON_GPU else 1e-3  # TRL adds 1e-4 to a group's deviation, and we add 1e-6

type Contenders = dict[str, Callable[[Any], Result]]


class Side:
    def __init__(self, module: str, model: str, environment: dict[str, str]) -> None:
        self._module, self._model, before = module, model, os.environ.copy()
        self._pool = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
        os.environ.update(environment)
        self._pool.submit(os.getpid).result()  # which starts the process
        os.environ.clear()
        os.environ.update(before)

    def run(self, function: str, *args: Any, **settings: Any) -> Result:
        return self._pool.submit(call, f"{self._module}:{function}", self._model, *args, **settings).result()

    def updating(self, **settings: Any) -> Callable[[Step], Result]:
        return partial(self.run, "update", **settings)


def fastest(candidates: Contenders, work: Any) -> Contenders:
    """A short run is too noisy to choose by, so then the two fastest go on."""
    seconds = {name: run(work).seconds for name, run in candidates.items()}
    print("Choosing among", "; ".join(f"{name}: {value:.1f} s" for name, value in seconds.items()), flush=True)
    ranked = sorted(seconds, key=seconds.__getitem__)
    return {name: candidates[name] for name in ranked[: 2 if seconds[ranked[0]] < SHORT_SECONDS else 1]}


def race(contenders: Contenders, rounds: Sequence[Any]) -> Table:
    """The order is reversed from round to round. In the result, TRL's fastest setting comes first."""
    table: Table = {name: [] for name in contenders}
    for number, work in enumerate(rounds):
        for name in list(contenders)[:: -1 if number % 2 else 1]:
            table[name].append(contenders[name](work))
        first = next(iter(table.values()))[-1]
        for name, (*_, last) in table.items():
            for ours, theirs in ((last.loss, first.loss), (last.grad_norm, first.grad_norm)):
                if ours is not None and not math.isclose(ours, theirs or 0, rel_tol=TOLERANCE, abs_tol=1e-6):
                    raise SystemExit(f"{name} computes something else: {last} against {first}")
    best = min((name for name in table if name.startswith("TRL")), key=lambda n: sum(r.seconds for r in table[n]))
    return {name: table[name] for name in sorted(table, key=lambda name: (name != best, name.startswith("ours")))}


def whole_steps(
    job: WholeStep, microbatches: Sequence[int], ours: Side, trl: Side, arguments: argparse.Namespace
) -> tuple[str, Table]:
    """Race whole steps against TRL at its fastest microbatch size, and against any other checkouts of this project."""
    sized = {f"TRL, {rows} rows": partial(trl.run, "whole_steps", job=job, microbatch=rows) for rows in microbatches}
    best, *_ = fastest({name: partial(run, steps=1) for name, run in sized.items()}, 0)
    runs = {best: sized[best], "ours": partial(ours.run, "whole_steps", job=job)}
    for checkout in arguments.checkouts:
        runs[OTHER_CHECKOUT + checkout.name] = partial(runs["ours"], checkout=checkout.resolve())
    contenders: Contenders = {name: partial(run, steps=arguments.steps) for name, run in runs.items()}
    return job.title, race(contenders, range(1, arguments.rounds + 1))


def measure(workload: str, ours: Side, trl: Side, arguments: argparse.Namespace) -> tuple[str, Table]:
    if workload == "images":
        with tempfile.TemporaryDirectory() as folder:
            subprocess.run([sys.executable, SHAPES_SCRIPT, "--folder", folder], check=True, stdout=subprocess.DEVNULL)
            return whole_steps(WholeStep.on_shapes(f"{folder}/train.jsonl"), (2, 4, 8), ours, trl, arguments)
    tokenizer, solutions = AutoTokenizer.from_pretrained(arguments.model), arguments.solutions
    if workload in DPO:
        title, longest = DPO[workload]
        recompute = longest == math.inf  # TRL's default. Without it, four pairs take more than 24 GiB
        pairs: Contenders = {
            f"TRL, 4 pairs{', recomputing' * recompute}": partial(trl.run, "dpo", microbatch=4, recompute=recompute),
            "TRL, 1 pair": partial(trl.run, "dpo", microbatch=1),
            "ours": partial(ours.run, "dpo"),
        }
        return title, race(pairs, pair_steps(arguments.pairs, arguments.rounds, tokenizer, longest))
    if workload == "step":
        return whole_steps(WholeStep("Whole GRPO step, default task"), (4, 8, 16, 32), ours, trl, arguments)
    if workload == "gsm8k":
        with tempfile.TemporaryDirectory() as folder:
            path = f"{folder}/gsm8k.jsonl"
            read(arguments.data).to_json(path)
            return whole_steps(WholeStep.on_gsm8k(path), (2, 4, 8), ours, trl, arguments)

    steps = Steps(tokenizer, read(arguments.data), solutions and read(solutions), arguments.rounds)
    sizes = {f"TRL, {n} row{'s' * (n > 1)}": trl.updating(microbatch=n) for n in (1, 2, 4, 8)}
    others = {"ours": ours.updating()}
    if workload == "sft":
        title, rounds = "SFT, 8 rows", steps.sft()
        sizes["TRL, 8 rows, padding-free"] = trl.updating(microbatch=8, padding_free=True)
        others |= {name: sizes[name] for name in ("TRL, 8 rows", "TRL, 8 rows, padding-free", "TRL, 1 row")}
        others["ours, one row's tokens"] = ours.updating(one_row=True)
    elif workload == "gains":
        title, rounds = "GRPO update, 4 groups of 4, true rewards", steps.groups_of_four()
        others = {f"ours, {name}": ours.updating(**settings) for name, settings in GAINS.items()}
    else:
        examples = 4 if workload == "few-shot" else 0
        if examples:
            del sizes["TRL, 8 rows"]  # which takes over 17 GiB, and so does not fit in 24 beside our side
        title, rounds = f"GRPO update, a group of 8, {examples} examples", steps.group_of_eight(examples)
    return title, race(fastest(sizes, rounds[0]) | others, rounds)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--data", default="openai/gsm8k:main", help="questions and answers: a file, or a hub id")
    parser.add_argument("--solutions", help="GSM8K's sampled solutions, likewise; without them, no GRPO updates")
    parser.add_argument("--pairs", help="preference pairs in ShareGPT's shape, as a JSON file, for DPO")
    parser.add_argument("--only", nargs="+", choices=(*WORKLOADS, *DPO, "images"))
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--steps", type=int, default=4, help="whole steps that a round times")
    parser.add_argument(
        "--checkouts", nargs="+", type=Path, default=[], help="other versions of this project, to race in whole steps"
    )
    parser.add_argument("--plot", metavar="FILE")
    arguments = parser.parse_args()
    workloads = arguments.only or (WORKLOADS if arguments.solutions else ("sft", "step", "gsm8k"))
    if not arguments.solutions and set(workloads) - {"sft", "step", "gsm8k", "images", *DPO}:
        parser.error("the GRPO updates need --solutions")
    if "images" in workloads and len(workloads) > 1:
        parser.error("images need another --model than the other workloads, so run them alone")
    if DPO.keys() & workloads and not arguments.pairs:
        parser.error("DPO needs --pairs")

    # TRL gets the memory settings of our workers, and keeps the spinning threads that suit a lone process.
    ours = Side("ours", arguments.model, CPU_SETTINGS)
    trl = Side("theirs", arguments.model, {name: value for name, value in CPU_SETTINGS.items() if "ALLOC" in name})
    if "images" not in workloads:
        warm_up = Step([[1] * 64] * 2, [[2] * 64] * 2)  # it allocates the optimizers' state
        ours.run("update", warm_up)
        trl.run("update", warm_up, microbatch=1)

    tables = {}
    for workload in workloads:
        title, tables[title] = measure(workload, ours, trl, arguments)
        show(title, tables[title])
    if arguments.plot:
        plot(tables, arguments.plot)


if __name__ == "__main__":
    main()

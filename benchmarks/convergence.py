"""Train the default SFT and GRPO jobs on both workers, with packing on and off, and plot their curves.

uv run benchmarks/convergence.py docs/images/convergence.svg [key=value ...]
"""

import sys
from itertools import product
from typing import Any

import matplotlib
from matplotlib.figure import Figure
from runs import MODES, column, run

PANELS = {"sft": ("train/loss", "validation/val_loss"), "grpo": ("train/reward", "validation/accuracy")}
WORKERS = {"DTensor": [], "Megatron": ["policy.megatron_cfg.enabled=true"]}
# The curves should coincide, so each has a mark that shows through the others.
STYLES: list[dict[str, Any]] = [
    {"linewidth": 5, "alpha": 0.35},
    {"linewidth": 1},
    {"marker": "o", "fillstyle": "none"},
    {"marker": "x"},
]


def main(path: str, overrides: list[str]) -> None:
    figure = Figure(figsize=(10, 3.6), layout="constrained")
    for axes, (algorithm, (name, validation)) in zip(figure.subplots(1, 2), PANELS.items(), strict=True):
        for (worker, mode), style in zip(product(WORKERS, ("packed", "padded")), STYLES, strict=True):
            metrics = run(algorithm, [*WORKERS[worker], *MODES[mode], "checkpointing.enabled=false", *overrides])
            curve, label = column(metrics, name), f"{worker}, {mode}"
            axes.plot(range(1, len(curve) + 1), curve, label=label, linestyle="" if "marker" in style else "-", **style)
            print(
                f"{algorithm}, {label}: {validation} {' → '.join(f'{v:.4f}' for v in column(metrics, validation))}; "
                f"policy_training {sum(column(metrics, 'timing/train/policy_training')):.1f} s",
                flush=True,
            )
        axes.set(title=algorithm.upper(), xlabel="step", ylabel=name)
        axes.xaxis.get_major_locator().set_params(integer=True)
        axes.legend()
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "fixed"}):
        figure.savefig(path, metadata={"Date": None})


if __name__ == "__main__":
    main(sys.argv[1], sys.argv[2:])

"""The part that gives TRL's `SFTTrainer` the model and the batches of the training part, and compares the two."""

import math
import sys
from dataclasses import dataclass
from importlib import import_module
from typing import Any

from nemo_rl.batch import Batch
from nemo_rl.compat.torch_out_of_memory import is_out_of_memory
from nemo_rl.nn import memory
from report_parts.hardware import gib, required_device
from report_parts.models import random_model
from report_parts.privacy import REPOSITORY
from report_parts.section import Context, Section, Skipped
from report_parts.training import step_batches

TOLERANCE = 0.05  # the relative difference between the two losses, or gradient norms, that bfloat16 may explain


@dataclass(frozen=True)
class Setting:
    rows: int  # of a microbatch
    padding_free: bool = False

    def __str__(self) -> str:
        return f"TRL, {self.microbatch}"

    @property
    def microbatch(self) -> str:
        return f"{self.rows} row{'s' if self.rows > 1 else ''}{', padding-free' if self.padding_free else ''}"


SETTINGS = (Setting(1), Setting(4), Setting(8), Setting(4, padding_free=True))


def compare(section: Section, context: Context, shape: str) -> None:
    device = required_device(context)
    ours = context.figures.get(f"steps of {shape}")
    if ours is None:
        raise Skipped(f"The training of {shape} has not been measured.")
    sys.path.append(str(REPOSITORY / "benchmarks" / "versus_trl"))  # its files import each other by their bare names
    theirs = import_module("theirs")
    model = random_model(context, shape)
    warm_up, batch, *_ = step_batches(shape, context.sizes)
    our_step = ours["steps"][1]

    section.paragraph(
        "The first timed step of the training above, with the same weights, sequences and optimizer. TRL has float32 "
        f"weights{' under bfloat16 autocast' if context.on_gpu else ''}, transformers' default attention, and no "
        "activation checkpointing. Each setting is a size of microbatch, and is warmed up first."
    )
    section.table("Trainer", "Seconds", "Peak memory", "Loss", "Gradient norm")
    _add_row(section, "nemo_rl", our_step["seconds"], ours["peak"], our_step["loss"], our_step["grad_norm"])
    seconds = {}
    for setting in SETTINGS:
        memory.release(device)
        try:
            theirs.update(model, _as_step(warm_up), setting.rows, setting.padding_free)
            result = theirs.update(model, _as_step(batch), setting.rows, setting.padding_free)
        except Exception as error:
            if not is_out_of_memory(error):
                raise
            section.row(setting, "out of memory", "", "", "")
            continue
        _add_row(section, setting, result.seconds, result.peak_mib * 2**20, result.loss, result.grad_norm)
        for name in ("loss", "grad_norm"):
            if not math.isclose(getattr(result, name), our_step[name], rel_tol=TOLERANCE):
                section.fail(f"{setting} has the {name} {getattr(result, name):.4f}, and nemo_rl {our_step[name]:.4f}.")
        seconds[setting] = result.seconds
        fastest = min(seconds, key=seconds.__getitem__)
        section.summarise(
            f"A step takes {our_step['seconds']:.3f} s in nemo_rl. TRL takes {seconds[fastest]:.3f} s at its best of "
            f"{len(seconds)} timed settings (microbatches of {fastest.microbatch})"
        )
    if not seconds:
        raise Skipped("TRL runs out of memory at every setting.")


def _as_step(batch: Batch) -> Any:
    """The batch as a `work.Step`. Each sequence's targets are its last tokens."""
    sequences = [tokens.tolist() for tokens in batch.tokens.split(batch.offsets.diff().tolist())]
    pairs = list(zip(sequences, batch.target_counts.tolist(), strict=True))
    prompts = [tokens[:-targets] for tokens, targets in pairs]
    return import_module("work").Step(prompts, completions=[tokens[-targets:] for tokens, targets in pairs])


def _add_row(section: Section, trainer: object, seconds: float, peak: float, loss: float, grad_norm: float) -> None:
    section.row(trainer, f"{seconds:.3f}", gib(peak), f"{loss:.4f}", f"{grad_norm:.4f}")

"""The part that compares the memory that training took with what `nemo-rl estimate` predicts for the same settings."""

from typing import Any

import torch
from worker import model_config

from nemo_rl.algorithms.sft import SFTJob
from nemo_rl.cli.estimate.command import estimate
from nemo_rl.cli.estimate.gpus import GIB, GPUS, Gpu
from nemo_rl.cli.estimate.verdict import Estimate
from nemo_rl.config.compose import compose
from report_parts.hardware import gib, required_device
from report_parts.section import Context, Section, Skipped


def compare(section: Section, context: Context) -> None:
    device = required_device(context)
    measured = {shape: context.figures.get(f"memory of {shape}") for shape in context.sizes.shapes}
    if not any(measured.values()):
        raise Skipped("No training has been measured.")
    section.paragraph(
        "`nemo-rl estimate` against a step with full microbatches of the longest sequences, in which every token is a "
        "target. The memory in all is what torch has reserved, and whatever else is on the GPU. torch keeps freed "
        "memory while there is room, so the step may need less than that."
    )
    if device.type != "cuda":
        section.paragraph("On a CPU, the measured peak is that of the whole process, and far above its tensors.")
    section.table("Shape", "Estimated peak of tensors", "Measured", "Ratio", "Estimated in all", "Measured in all")
    ratios = []
    for shape, memory in measured.items():
        if memory is None:
            continue
        result = _estimate(context, device, shape, memory["settings"])
        peak = result.peak_gib * GIB
        ratio = f"{memory['peak'] / peak:.2f}" if device.type == "cuda" else "not comparable"
        in_all = gib(memory["in_all"]) if "in_all" in memory else "unknown"
        section.row(shape, gib(peak), gib(memory["peak"]), ratio, gib(result.needed_gib * GIB), in_all)
        ratios.append(f"{ratio} for {shape}")
        if device.type == "cuda":
            section.summarise(f"Measured peak over estimated peak: {'; '.join(ratios)}")
        else:
            section.summarise("The estimate runs. A CPU cannot test it, as only the whole process's memory is measured")


def _estimate(context: Context, device: torch.device, shape: str, settings: dict[str, Any]) -> Estimate:
    folder = context.folder / f"config-of-{shape}"
    model_config(shape).save_pretrained(folder)
    policy = {"model_name": str(folder), "precision": "bfloat16", **settings}
    config = {f"policy.{key}": value for key, value in policy.items()}
    if device.type != "cuda":  # the estimate then takes nothing from the GPU's description but its capability
        return estimate(compose(SFTJob, config={**config, "cluster.cpu_workers": 1}), GPUS["h100"])
    properties = torch.cuda.get_device_properties(device)
    gpu = Gpu(properties.name, properties.total_memory / GIB, (properties.major, properties.minor))
    return estimate(compose(SFTJob, config={**config, "cluster.gpus_per_node": 1}), gpu)

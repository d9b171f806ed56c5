"""Turns the simulated ranks' counts into the result of `nemo-rl estimate`."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

from nemo_rl.cli.estimate.advice import advise
from nemo_rl.cli.estimate.generator import GeneratorMemory
from nemo_rl.cli.estimate.gpus import GIB, Gpu
from nemo_rl.cli.estimate.processes import TowerReport
from nemo_rl.cli.estimate.usage import GpuUsage, ModelUsage
from nemo_rl.nn import pretrained
from nemo_rl.policy.batching import budget_sections
from nemo_rl.run.job import Job
from nemo_rl.runtime.layout import ClusterLayout


@dataclass(frozen=True)
class ModelEstimate:
    """The figures of one model, for its busiest rank. The fields are named as in `Estimate`."""

    start_gib: float
    parts_gib: dict[str, float]
    microbatch_tokens: int
    flops: int
    other_bytes: int
    tower: dict[str, float] | None


@dataclass(frozen=True)
class Estimate:
    """What `nemo-rl estimate --json` prints. docs/reference/estimate-and-doctor.md describes the fields."""

    fits: bool
    gpu: str
    ranks: int
    memory_gib: float
    needed_gib: float
    peak_gib: float
    start_gib: float
    host_gib: float
    parts_gib: dict[str, float]
    generator: dict[str, float] | None
    microbatch_tokens: int
    flops: int
    other_bytes: int
    advice: list[str]
    notes: list[str]
    tower: dict[str, float] | None = None
    models: dict[str, ModelEstimate] = field(default_factory=dict)  # those other than the policy, by name


def judge(
    job: Job, layout: ClusterLayout, gpu: Gpu, *, models: Mapping[str, ModelUsage], generator: GeneratorMemory | None
) -> Estimate:
    """Add up what shares the busiest GPU, and compare it with the GPU's memory.

    Args:
        job: The job's config.
        layout: Its placement on the cluster.
        gpu: The model of GPU.
        models: What the simulations have counted for each of the job's models, by name.
        generator: The generator's memory, if the job samples.
    """
    usage = GpuUsage(gpu, layout, models, generator)
    advice = advise(usage)
    policy = _model_estimate(usage.policy)
    beside_policy = {"activations": usage.activations}
    if usage.resident_generator:
        beside_policy["generator"] = usage.resident_generator
    beside_policy |= {name: model.state for name, model in usage.further_models.items()}
    return Estimate(
        fits=not advice,
        gpu=gpu.name,
        ranks=layout.ranks,
        memory_gib=_gib(gpu.memory),
        needed_gib=_gib(usage.needed(usage.peak)),
        peak_gib=_gib(usage.peak),
        start_gib=_gib(usage.start),
        host_gib=_gib(sum(model.host(saves=job.checkpointing.enabled) for model in models.values())),
        parts_gib=policy.parts_gib | {name: _gib(size) for name, size in beside_policy.items()},
        generator=_generator_fields(generator) if generator else None,
        microbatch_tokens=policy.microbatch_tokens,
        flops=policy.flops,
        other_bytes=policy.other_bytes,
        advice=advice,
        notes=list(dict.fromkeys(note for model in models.values() for note in _notes(model))),
        tower=policy.tower,
        models={name: _model_estimate(model) for name, model in usage.further_models.items()},
    )


def _model_estimate(model: ModelUsage) -> ModelEstimate:
    report = model.busiest
    microbatches_per_pass = model.config.parallelism.microbatches(1)
    return ModelEstimate(
        start_gib=_gib(model.start),
        parts_gib={
            "weights": _gib(report.weights),
            "gradients": _gib(report.gradients),
            "optimizer": _gib(report.optimizer),
            "activations": _gib(model.activations),
        },
        microbatch_tokens=report.tokens,
        flops=report.microbatch.flops // microbatches_per_pass,
        other_bytes=report.microbatch.moved.total() // microbatches_per_pass,
        tower=_tower_fields(report.tower) if report.tower else None,
    )


def _generator_fields(generator: GeneratorMemory) -> dict[str, float]:
    return {
        "weights_gib": _gib(generator.weights),
        "cache_gib": _gib(generator.cache),
        "cache_tokens": generator.cache_tokens,
    }


def _tower_fields(tower: TowerReport) -> dict[str, float]:
    width, height = tower.image_size
    return {
        "image_width": width,
        "image_height": height,
        "image_tokens": tower.image_tokens,
        "weights_gib": _gib(tower.weights),
        "copies_gib": _gib(tower.copies),
        "image_gib": _gib(tower.peak),
        "flops": tower.flops,
    }


def _notes(model: ModelUsage) -> Iterator[str]:
    """Where a real run will differ from the simulation, or from what the config asks for."""
    config = model.config
    if fallback := model.busiest.fallback:
        yield fallback
    if config.stated_budget(True, *budget_sections(config, True)) == "auto":
        yield "train_mb_tokens=auto is estimated at the default. A run takes as many more as fit."
    if config.compile:
        yield f"Layers are counted with the fused kernels, and not as {config.key('compile')}=true would fuse them."
    if pretrained.num_experts(pretrained.load_config(config.model_name)):
        yield "Experts are taken to get equal numbers of tokens. A busy one takes more memory."


def _gib(size: int) -> float:
    return round(size / GIB, 6)

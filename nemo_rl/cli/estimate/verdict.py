"""Turns the simulated ranks' counts into the result of `nemo-rl estimate`: whether a job fits, and what to change."""

from dataclasses import dataclass

from nemo_rl.cli.estimate.generator import GeneratorMemory
from nemo_rl.cli.estimate.gpus import GIB, PROCESS_OVERHEAD, Gpu
from nemo_rl.cli.estimate.processes import Report, TowerReport
from nemo_rl.nn import pretrained
from nemo_rl.policy.batching import budget_sections
from nemo_rl.run.job import Job
from nemo_rl.runtime.layout import ClusterLayout

FRAGMENTATION = 0.05  # the allocator's waste, as a share of the tensors' peak; assumed, not measured
_CLUSTER_KEYS = "cluster.num_nodes and cluster.gpus_per_node"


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


@dataclass(frozen=True)
class _GpuUsage:
    """The bytes on the busiest GPU, in each phase of the job."""

    policy: Report  # of the pipeline stage that needs the most in training
    policy_start: int  # the peak while the policy's worker starts
    refit: int  # the peak during a refit, including the weights of a generator on the same GPU
    resident_generator: int  # what a generator keeps on this GPU while the policy trains
    teacher: int  # the teacher's peak, which its process keeps while the policy trains
    process_overhead: int  # of all the processes on this GPU

    @property
    def model_state(self) -> int:
        return self.policy.weights + self.policy.gradients + self.policy.optimizer

    @property
    def policy_peak(self) -> int:
        return max(self.policy.training_peak, self.policy_start)

    @property
    def peak(self) -> int:
        return max(self.policy_peak + self.resident_generator + self.teacher, self.refit)

    def needed(self, tensor_bytes: int) -> int:
        """The GPU memory that it takes to hold `tensor_bytes` of tensors."""
        return int(tensor_bytes * (1 + FRAGMENTATION)) + self.process_overhead


def judge(
    job: Job,
    layout: ClusterLayout,
    gpu: Gpu,
    *,
    stages: list[Report],
    generator: GeneratorMemory | None,
    teacher_peak: int,
) -> Estimate:
    """Add up what shares the busiest GPU, and compare it with the GPU's memory.

    Args:
        job: The job's config.
        layout: Its placement on the cluster.
        gpu: The model of GPU.
        stages: The reports of the policy's simulated pipeline stages.
        generator: The generator's memory, if the job samples.
        teacher_peak: The peak bytes of a rank of the teacher, or 0.
    """
    colocated = generator if layout.colocated else None
    processes = 1 + bool(colocated) + bool(teacher_peak)
    usage = _GpuUsage(
        policy=max(stages, key=lambda stage: stage.training_peak),
        policy_start=max(stage.start.peak for stage in stages),
        refit=max(stage.refit.peak for stage in stages) + (colocated.weights if colocated else 0),
        resident_generator=colocated.weights + colocated.cache if colocated and not colocated.is_vllm else 0,
        teacher=teacher_peak,
        process_overhead=PROCESS_OVERHEAD * processes if layout.on_gpus else 0,
    )
    advice = _advice(job, layout, gpu, usage, generator)
    report = usage.policy
    microbatches_per_pass = job.policy.parallelism.microbatches(1)
    return Estimate(
        fits=not advice,
        gpu=gpu.name,
        ranks=layout.ranks,
        memory_gib=_gib(gpu.memory),
        needed_gib=_gib(usage.needed(usage.peak)),
        peak_gib=_gib(usage.peak),
        start_gib=_gib(usage.policy_start),
        host_gib=_gib(max(_host_bytes(job, stage) for stage in stages)),
        parts_gib={name: _gib(size) for name, size in _parts(usage).items()},
        generator=_generator_fields(generator) if generator else None,
        microbatch_tokens=report.tokens,
        flops=report.microbatch.flops // microbatches_per_pass,
        other_bytes=report.microbatch.moved.total() // microbatches_per_pass,
        advice=advice,
        notes=_notes(job, report),
        tower=_tower_fields(report.tower) if report.tower else None,
    )


def _parts(usage: _GpuUsage) -> dict[str, int]:
    parts = {
        "weights": usage.policy.weights,
        "gradients": usage.policy.gradients,
        "optimizer": usage.policy.optimizer,
        "activations": max(0, usage.policy.training_peak - usage.model_state),
    }
    if usage.resident_generator:
        parts["generator"] = usage.resident_generator
    if usage.teacher:
        parts["teacher"] = usage.teacher
    return parts


def _host_bytes(job: Job, stage: Report) -> int:
    copy_for_saving = stage.weights + stage.optimizer if job.checkpointing.enabled else 0
    return stage.host + copy_for_saving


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


def _advice(
    job: Job, layout: ClusterLayout, gpu: Gpu, usage: _GpuUsage, generator: GeneratorMemory | None
) -> list[str]:
    """What to change for each thing that does not fit. Empty if the job fits."""

    def is_too_much(tensor_bytes: int) -> bool:
        return usage.needed(tensor_bytes) > gpu.memory

    advice = list(generator.advice) if generator else []
    if is_too_much(usage.peak) and usage.teacher > usage.policy.training_peak:
        advice.append(
            f"The teacher takes {_gib(usage.teacher):.1f} GiB. Split it over more ranks, through {_CLUSTER_KEYS}."
        )
    other_models = usage.resident_generator + usage.teacher  # no change to the policy frees these bytes
    if generator and usage.resident_generator and is_too_much(usage.peak) and generator.cache > usage.policy_peak:
        # The generator's cache is to blame. The policy is judged as if the cache were gone.
        advice = [generator.how_to_shrink]
        other_models = generator.weights + usage.teacher

    if is_too_much(usage.policy.training_peak + other_models):
        room_for_activations = gpu.memory - usage.needed(usage.model_state + other_models)
        if room_for_activations > usage.model_state / 10:  # with less, hardly any microbatch would fit
            tower = usage.policy.tower
            if tower and tower.peak > room_for_activations / 2:
                advice.append(
                    f"One image takes {_gib(tower.peak):.1f} GiB in the vision tower. Make the images smaller, through "
                    "policy.processor_kwargs."
                )
            advice += _advice_on_activations(job)
        else:
            advice += _advice_on_model_state(job, layout, usage.model_state, room_for_activations)
    elif is_too_much(usage.refit):
        advice.append(
            f"A refit takes {_gib(usage.refit):.1f} GiB. Raise policy.generation.vllm_cfg.tensor_parallel_size, or use "
            "more ranks."
        )

    if is_too_much(usage.policy_start + other_models) and usage.policy_start > usage.model_state:
        start = f"The start takes {_gib(usage.policy_start):.1f} GiB on each rank"
        if job.policy.megatron_cfg.enabled:
            advice.append(f"{start}. {_advice_on_megatron_parallelism(job)}")
        else:
            advice.append(
                f"{start}, as it checks a float32 copy of its first layers. Use more ranks, through {_CLUSTER_KEYS}."
            )
    return advice


def _advice_on_activations(job: Job) -> list[str]:
    policy = job.policy
    advice = []
    worker_section = "megatron_cfg" if policy.megatron_cfg.enabled else "dtensor_cfg"
    if not getattr(policy, worker_section).activation_checkpointing:
        advice.append(f"Set policy.{worker_section}.activation_checkpointing=true, which costs a third more FLOPs.")
    sections = budget_sections(policy, True)
    if not sections:
        return [*advice, f"Lower policy.train_micro_batch_size={policy.train_micro_batch_size}."]
    token_budget = policy.budget(True, *sections)
    if token_budget > policy.longest_row(sections[0]):
        batching_section = "sequence_packing" if policy.sequence_packing.enabled else "dynamic_batching"
        return [*advice, f"Set policy.{batching_section}.train_mb_tokens below {token_budget}."]
    length = policy.max_total_sequence_length
    return [*advice, f"Lower policy.max_total_sequence_length={length}, or raise {policy.parallel_keys['context']}."]


def _advice_on_model_state(job: Job, layout: ClusterLayout, model_state: int, room_for_activations: int) -> list[str]:
    policy = job.policy
    size = f"{_gib(model_state):.1f} GiB on each of {layout.ranks} ranks"
    problem = f"Weights, gradients and the optimizer's state take {size}."
    if policy.megatron_cfg.enabled:
        advice = [f"{problem} {_advice_on_megatron_parallelism(job)}"]
    else:
        # Double the ranks until a rank's share of the state leaves a third of the usable memory for activations.
        usable = model_state + room_for_activations
        ranks = layout.ranks * 2
        while model_state * layout.ranks / ranks > usable * 2 / 3 and ranks < 2**16:
            ranks *= 2
        advice = [f"{problem} Try {ranks} ranks of the policy, through {_CLUSTER_KEYS}."]
        if layout.on_gpus and not policy.dtensor_cfg.cpu_offload:
            advice.append("Or keep them in host memory, with policy.dtensor_cfg.cpu_offload=true.")
    if not policy.lora.enabled:
        advice.append("Or train an adapter, with policy.lora.enabled=true.")
    return advice


def _advice_on_megatron_parallelism(job: Job) -> str:
    """Advise more tensor or pipeline parallelism.

    More data-parallel ranks would not help much, because Megatron splits only the optimizer's state over them.
    """
    return f"Raise {job.policy.parallel_keys['tensor']} or {job.policy.parallel_keys['pipeline']}, on more GPUs."


def _notes(job: Job, report: Report) -> list[str]:
    """Where a real run will differ from the simulation, or from what the config asks for."""
    notes = [report.fallback] if report.fallback else []
    if job.policy.stated_budget(True, *budget_sections(job.policy, True)) == "auto":
        notes.append("train_mb_tokens=auto is estimated at the default. A run takes as many more as fit.")
    if job.policy.compile:
        notes.append("Layers are counted with the fused kernels, and not as policy.compile=true would fuse them.")
    if pretrained.num_experts(pretrained.load_config(job.policy.model_name)):
        notes.append("Experts are taken to get equal numbers of tokens. A busy one takes more memory.")
    return notes


def _gib(size: int) -> float:
    return round(size / GIB, 6)

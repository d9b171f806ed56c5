"""`nemo-rl estimate`: whether a job fits its GPUs, what takes the memory, and what to change."""

import json
from collections.abc import Iterator
from dataclasses import asdict, dataclass, replace
from typing import Any

import psutil
import torch

from nemo_rl.algorithms.distillation import DistillationJob
from nemo_rl.algorithms.grpo import GRPOJob
from nemo_rl.algorithms.losses import ClippedLoss
from nemo_rl.base.streams import say
from nemo_rl.cli.estimate.generator import GeneratorMemory, generator_memory
from nemo_rl.cli.estimate.gpus import CONTEXT, GIB, GPUS, Gpu
from nemo_rl.cli.estimate.processes import Report, Setup, simulate
from nemo_rl.client.model_info import ModelInfo
from nemo_rl.nn import pretrained
from nemo_rl.nn.outputs import SCORE, OutputSpec
from nemo_rl.nn.sampling import Sampling
from nemo_rl.policy.backends import WorkerSpec, check_backend
from nemo_rl.policy.batching import budget_sections
from nemo_rl.policy.config import PLANNED_LENGTH, PolicyConfig
from nemo_rl.policy.megatron.stages import chunk_layers
from nemo_rl.policy.optimizer import check_optimizer
from nemo_rl.policy.roles import naming_the_teacher
from nemo_rl.run.job import Job, RolloutJob
from nemo_rl.run.rows import length_limit, longest_sequence
from nemo_rl.runtime.layout import ClusterLayout, plan_layout

FRAGMENTATION = 0.05  # of the tensors' peak; assumed, not measured
_THROUGH_CLUSTER = "through cluster.num_nodes and cluster.gpus_per_node."


@dataclass(frozen=True)
class Estimate:
    """Its fields are those of the JSON, which docs/gpus.md describes."""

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


def run(job: Job, gpu: str, as_json: bool) -> None:
    result = estimate(job, GPUS[gpu])
    for line in [json.dumps(asdict(result))] if as_json else _lines(job, result):
        say(line)


def estimate(job: Job, gpu: Gpu) -> Estimate:
    shape = _shape(job)
    job, length_notes = _with_length(job)
    check_optimizer(job.policy.optimizer)
    policy = _as_simulated(job.policy, shape)
    if not shape.on_gpus:
        gpu = replace(gpu, name="cpu", gib=psutil.virtual_memory().total / GIB / max(shape.policy))

    setup, generator = Setup(WorkerSpec(policy), gpu, shape.ranks), None
    if policy.has_score_head:
        setup = replace(setup, outputs=OutputSpec(names=SCORE))
    if isinstance(job, RolloutJob):
        generator = generator_memory(job.policy, model := pretrained.load_config(policy.model_name), gpu, shape.on_gpus)
        setup = replace(setup, stored_as=model if generator.is_vllm else None)
        offloads = shape.colocated and generator.is_vllm
        setup = replace(setup, shares_prefixes=policy.sequence_packing.share_prefixes, refits=True, offloads=offloads)
    if isinstance(job, GRPOJob):
        own, loss = job.policy.generation, ClippedLoss(job.loss_fn, job.max_new_tokens)
        names = ("logprobs", "entropy") if loss.needs_entropy else ("logprobs",)
        outputs = OutputSpec(Sampling(own.temperature, own.top_k, own.top_p), names)
        setup = replace(setup, worker=WorkerSpec(policy, loss.needs_reference), outputs=outputs)
    teacher = 0
    if isinstance(job, DistillationJob):
        with naming_the_teacher():
            frozen = WorkerSpec(_as_simulated(job.models["teacher"], shape))
            top = OutputSpec(names=("top_ids", "top_logprobs"), top=job.distillation.topk_logits_k)
            teacher = max(own.training_peak for own in _stages(Setup(frozen, gpu, shape.ranks, outputs=top)))
    result = _judged(job, shape, gpu, _stages(setup), generator, teacher)
    return replace(result, notes=[*result.notes, *length_notes])


def _with_length(job: Job) -> tuple[Job, list[str]]:
    """The job with the longest sequence that a run could have as its limit, and notes that say what that is."""
    if job.policy.max_total_sequence_length:
        return job, []
    if isinstance(job, RolloutJob) and job.env.program:
        limit = length_limit(job, pretrained.load_config(pretrained.resolve_name(job.policy.model_name)))
        length, reason = limit.tokens, f"as an episode may fill {limit.name}"
    elif job.data.train.data_path:
        length, reason = longest_sequence(job, ModelInfo.open(job.policy)), "as the longest in the data may"
    else:
        length = PLANNED_LENGTH + (job.policy.generation.max_new_tokens or 0 if isinstance(job, RolloutJob) else 0)
        reason = f"since {job.data.train.name} is not read for an estimate"
    note = f"Sequences are taken to reach {length:,} tokens, {reason}. policy.max_total_sequence_length sets a limit."
    return job.model_copy(update={"policy": job.policy.with_length(length)}), [note]


def _as_simulated(config: PolicyConfig, shape: ClusterLayout) -> PolicyConfig:
    config = config.model_copy(update={"model_name": pretrained.resolve_name(config.model_name)})
    check_backend(config, pretrained.load_config(config.model_name))
    if shape.on_gpus:
        return config
    precision = "float32" if config.precision == "auto" else config.precision  # the same tensors as on a CPU
    return config.model_copy(update={"precision": precision, "fused_kernels": False})


def _stages(setup: Setup) -> list[Report]:
    """The first pipeline stage keeps the most activations, the last has the head, and another may have more layers."""
    config, stages = setup.worker.config, setup.worker.config.parallelism.pipeline
    chosen = {0, stages - 1}
    if stages > 2:
        chunks = chunk_layers(
            config.megatron_cfg, len(pretrained.layer_configs(pretrained.load_config(config.model_name)))
        )
        chosen.add(max(range(stages), key=lambda stage: sum(map(len, chunks[stage::stages]))))
    return simulate([replace(setup, rank=stage * setup.ranks // stages) for stage in sorted(chosen)])


def _shape(job: Job) -> ClusterLayout:
    """The cluster that the config describes, which need not exist. By default a node is like this machine."""
    cluster, fewest = job.cluster, job.fewest_ranks
    generation = job.policy.generation if isinstance(job, RolloutJob) else None
    least = -(-fewest // cluster.num_nodes)
    if generation:
        least = max(least, -(-generation.vllm_cfg.tensor_parallel_size // cluster.num_nodes)) * (
            1 if generation.colocated.enabled else 2
        )
    gpus = cluster.gpus_per_node or (0 if cluster.cpu_workers else torch.cuda.device_count() or least)
    shape = plan_layout(cluster, [gpus] * cluster.num_nodes, fewest, generation)
    job.check_ranks(shape.policy)
    return shape


def _judged(
    job: Job, shape: ClusterLayout, gpu: Gpu, reports: list[Report], generator: GeneratorMemory | None, teacher: int
) -> Estimate:
    """`teacher` is that model's peak, which its process keeps while the policy trains."""
    report = max(reports, key=lambda own: own.training_peak)
    beside = generator if generator and shape.colocated else None
    contexts = CONTEXT * shape.on_gpus * (1 + bool(beside) + bool(teacher))
    resident = beside.weights + beside.cache if beside and not beside.is_vllm else 0
    start = max(own.start.peak for own in reports)
    refit = max(own.refit.peak for own in reports) + (beside.weights if beside else 0)
    peak = max(max(report.training_peak, start) + resident + teacher, refit)

    def needed(size: int) -> int:
        return int(size * (1 + FRAGMENTATION)) + contexts

    parts = {"weights": report.weights, "gradients": report.gradients, "optimizer": report.optimizer}
    state = sum(parts.values())
    parts |= {"activations": max(0, report.training_peak - state), **({"generator": resident} if resident else {})}
    parts |= {"teacher": teacher} if teacher else {}
    advice = list(generator.advice) if generator else []
    if teacher > report.training_peak and needed(peak) > gpu.memory:
        advice.append(f"The teacher takes {_gib(teacher):.1f} GiB. Split it over more ranks, {_THROUGH_CLUSTER}")
    fixed = resident + teacher  # what no change to the policy frees
    if beside and resident and needed(peak) > gpu.memory and beside.cache > max(report.training_peak, start):
        advice, fixed = [beside.remedy], beside.weights + teacher
    if needed(report.training_peak + fixed) > gpu.memory:
        advice += _advice(job, shape, report, room=gpu.memory - needed(state + fixed))
    elif needed(refit) > gpu.memory:
        remedy = "Raise policy.generation.vllm_cfg.tensor_parallel_size, or use more ranks."
        advice.append(f"A refit takes {_gib(refit):.1f} GiB. {remedy}")
    if needed(start + fixed) > gpu.memory and start > state:
        cause = f", as it checks a float32 copy of its first layers. Use more ranks, {_THROUGH_CLUSTER}"
        remedy = f". {_split_further(job)}" if job.policy.megatron_cfg.enabled else cause
        advice.append(f"The start takes {_gib(start):.1f} GiB on each rank{remedy}")
    notes = [*filter(None, [report.fallback])]
    if job.policy.stated_budget(True, *budget_sections(job.policy, True)) == "auto":
        notes.append("train_mb_tokens=auto is estimated at the default. A run takes as many more as fit.")
    if job.policy.compile:
        notes.append("Layers are counted with the fused kernels, and not as policy.compile=true would fuse them.")
    if pretrained.num_experts(pretrained.load_config(job.policy.model_name)):
        notes.append("Experts are taken to get equal numbers of tokens. A busy one takes more memory.")
    return Estimate(
        fits=not advice,
        gpu=gpu.name,
        ranks=shape.ranks,
        memory_gib=_gib(gpu.memory),
        needed_gib=_gib(needed(peak)),
        peak_gib=_gib(peak),
        start_gib=_gib(start),
        host_gib=_gib(max(own.host + (own.weights + own.optimizer) * job.checkpointing.enabled for own in reports)),
        parts_gib={name: _gib(size) for name, size in parts.items()},
        generator=_described(generator) if generator else None,
        microbatch_tokens=report.tokens,
        flops=report.microbatch.flops // job.policy.parallelism.microbatches(1),
        other_bytes=report.microbatch.moved.total() // job.policy.parallelism.microbatches(1),
        advice=advice,
        notes=notes,
    )


def _advice(job: Job, shape: ClusterLayout, report: Report, room: int) -> Iterator[str]:
    """`room` is what is left for activations."""
    policy = job.policy
    section = "megatron_cfg" if policy.megatron_cfg.enabled else "dtensor_cfg"
    state = report.weights + report.gradients + report.optimizer
    if room > state / 10:  # or hardly any microbatch would fit
        if not getattr(policy, section).activation_checkpointing:
            yield f"Set policy.{section}.activation_checkpointing=true, which costs a third more FLOPs."
        if not (sections := budget_sections(policy, True)):
            yield f"Lower policy.train_micro_batch_size={policy.train_micro_batch_size}."
        elif (budget := policy.budget(True, *sections)) > policy.longest_row(sections[0]):
            name = "sequence_packing" if policy.sequence_packing.enabled else "dynamic_batching"
            yield f"Set policy.{name}.train_mb_tokens below {budget}."
        else:
            key = policy.parallel_keys["context"]
            yield f"Lower policy.max_total_sequence_length={policy.max_total_sequence_length}, or raise {key}."
        return
    what = f"Weights, gradients and the optimizer's state take {_gib(state):.1f} GiB on each of {shape.ranks} ranks."
    if policy.megatron_cfg.enabled:
        yield f"{what} {_split_further(job)}"
    else:
        ranks = shape.ranks * 2
        while state * shape.ranks / ranks > (room + state) * 2 / 3 and ranks < 2**16:
            ranks *= 2
        yield f"{what} Try {ranks} ranks of the policy, {_THROUGH_CLUSTER}"
        if shape.on_gpus and not policy.dtensor_cfg.cpu_offload:
            yield "Or keep them in host memory, with policy.dtensor_cfg.cpu_offload=true."
    if not policy.lora.enabled:
        yield "Or train an adapter, with policy.lora.enabled=true."


def _split_further(job: Job) -> str:
    """Megatron's data-parallel ranks split only the optimizer's state."""
    return f"Raise {job.policy.parallel_keys['tensor']} or {job.policy.parallel_keys['pipeline']}, on more GPUs."


def _described(generator: GeneratorMemory) -> dict[str, Any]:
    sizes = {"weights_gib": _gib(generator.weights), "cache_gib": _gib(generator.cache)}
    return sizes | {"cache_tokens": generator.cache_tokens}


def _lines(job: Job, result: Estimate) -> Iterator[str]:
    verdict = "It fits" if result.fits else "It does not fit"
    yield f"{job.title} on {job.policy.model_name}, with {result.ranks} of {result.gpu}. {verdict}."
    yield f"The busiest rank needs {result.needed_gib:.1f} GiB of {result.memory_gib:.1f}:"
    phase = "start" if result.start_gib + result.parts_gib.get("generator", 0) > result.peak_gib - 1e-3 else "refit"
    rest = {phase: result.peak_gib - sum(result.parts_gib.values()), "allowance": result.needed_gib - result.peak_gib}
    for name, size in (result.parts_gib | {name: size for name, size in rest.items() if size > 0.05}).items():
        yield f"  {name:12}{size:7.1f}"
    yield f"Its start takes {result.start_gib:.1f} GiB, and it holds up to {result.host_gib:.1f} GiB on the host."
    if own := result.generator:
        sizes = f"{own['weights_gib']:.1f} GiB of weights, and {own['cache_gib']:.1f} GiB of cache"
        yield f"A rank of the generator has {sizes} for {own['cache_tokens']:,} tokens."
    work = f"{result.flops / 1e12:,.1f} TFLOP, and moves {result.other_bytes / 1e9:,.1f} GB besides"
    yield f"A microbatch of {result.microbatch_tokens:,} tokens takes {work}."
    yield from (*result.notes, *result.advice, "These figures are counted on a simulated GPU, not measured.")


def _gib(size: int) -> float:
    return round(size / GIB, 6)

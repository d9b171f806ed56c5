"""The `nemo-rl estimate` command: turns a job into simulations of its busiest ranks, and prints the result."""

import json
from collections.abc import Iterator
from dataclasses import asdict, replace
from math import ceil

import psutil
import torch

from nemo_rl.algorithms.distillation import DistillationJob
from nemo_rl.algorithms.policy_gradient_config import PolicyGradientJob
from nemo_rl.base.streams import say
from nemo_rl.checkpoint.model_finder import ModelFinder
from nemo_rl.cli.estimate.generator import check_generator, generator_memory, uses_vllm
from nemo_rl.cli.estimate.gpus import GIB, GPUS, Gpu
from nemo_rl.cli.estimate.image_size import choose_image_size
from nemo_rl.cli.estimate.processes import Setup, simulate
from nemo_rl.cli.estimate.usage import ModelUsage
from nemo_rl.cli.estimate.verdict import Estimate, judge
from nemo_rl.client.model_info import ModelInfo
from nemo_rl.client.session import POLICY
from nemo_rl.errors import UserError
from nemo_rl.nn import pretrained
from nemo_rl.nn.image_processor import takes_images
from nemo_rl.nn.outputs import OutputSpec
from nemo_rl.nn.sampling import Sampling
from nemo_rl.policy.backends import WorkerSpec, check_backend
from nemo_rl.policy.config import PLANNED_LENGTH, PolicyConfig
from nemo_rl.policy.dtensor.sharding import layers_of
from nemo_rl.policy.megatron.stages import chunk_layers
from nemo_rl.policy.optimizer import check_optimizer
from nemo_rl.run.job import Job
from nemo_rl.run.rollout_job import RolloutJob
from nemo_rl.run.rows import length_limit, longest_sequence
from nemo_rl.runtime.layout import ClusterLayout, plan_layout


def run(job: Job, gpu: str, as_json: bool, image_size: str | None = None) -> None:
    """Print the estimate for a job on the GPU model named `gpu`, as text or as one JSON object."""
    result = estimate(job, GPUS[gpu], image_size)
    if as_json:
        say(json.dumps(asdict(result)))
        return
    for line in _as_text(job, result):
        say(line)


def estimate(job: Job, gpu: Gpu, image_size: str | None = None) -> Estimate:
    """Simulate a job on the cluster that its config describes. That takes no GPU, and none of the model's weights.

    `image_size`, such as "1024x768", counts images of that width and height, whatever the data has.

    Raises:
        UserError: A run would refuse the job, or the job cannot be simulated.
    """
    layout = _cluster_layout(job)
    job = job.with_defaults(layout.on_gpus)
    model_notes: list[str] = []
    finder = ModelFinder(with_weights=False, report=model_notes.append)
    job, length_notes = _with_length_limit(_with_models_found(job, finder), finder)
    if not layout.on_gpus:  # each rank gets an equal share of this machine's memory
        gpu = replace(gpu, name="cpu", gib=psutil.virtual_memory().total / GIB / max(layout.policy))
    models = {name: config.named(name) for name, config in job.models.items()}
    setups = [_setup(job, _config_to_simulate(config, layout), layout, gpu) for config in models.values()]
    images = choose_image_size(job, finder, image_size)
    usages = _simulate_models([_with_images(setup, images.pixels) for setup in setups])
    generator = None
    if isinstance(job, RolloutJob):
        model_config = pretrained.load_config(job.policy.model_name)
        tower = usages[POLICY].busiest.tower
        generator = generator_memory(job.policy, model_config, gpu, layout.on_gpus, tower=tower, models=list(models))
    result = judge(job, layout, gpu, models=usages, generator=generator)
    image_notes = [images.note] if images.note else []
    return replace(result, notes=[*image_notes, *result.notes, *length_notes, *model_notes])


def _cluster_layout(job: Job) -> ClusterLayout:
    """Place the job on the cluster that its config describes, which need not exist.

    If the config does not say, a node has as many GPUs as this machine, or else as few as the job can run on.
    """
    cluster = job.cluster
    generation = job.policy.generation if isinstance(job, RolloutJob) else None
    fewest_gpus_per_node = ceil(job.fewest_ranks / cluster.num_nodes)
    if generation:
        generator_gpus_per_node = ceil(generation.vllm_cfg.tensor_parallel_size / cluster.num_nodes)
        fewest_gpus_per_node = max(fewest_gpus_per_node, generator_gpus_per_node)
        if not generation.colocated.enabled:
            fewest_gpus_per_node *= 2

    if cluster.gpus_per_node:
        gpus_per_node = cluster.gpus_per_node
    elif cluster.cpu_workers:
        gpus_per_node = 0
    else:
        gpus_per_node = torch.cuda.device_count() or fewest_gpus_per_node
    layout = plan_layout(cluster, [gpus_per_node] * cluster.num_nodes, job.fewest_ranks, generation)
    job.check_ranks(layout.policy)
    return layout


def _with_models_found(job: Job, finder: ModelFinder) -> Job:
    """A copy of the job that names each model as transformers loads it, also where the user named a run."""
    sections = {}
    for name, config in job.models.items():
        found = finder.find(config.named(name).key("model_name"), config.model_name)
        sections[name] = getattr(job, name).model_copy(update={"model_name": found})
    return job.model_copy(update=sections)


def _with_length_limit(job: Job, finder: ModelFinder) -> tuple[Job, list[str]]:
    """If the job has no limit on a sequence's length, give it the longest that a run could reach, with a note."""
    if job.policy.max_total_sequence_length:
        return job, []
    hub_sets = [source.location for source in job.data.train_sources if not source.data_path]
    if isinstance(job, RolloutJob) and job.has_episodes:
        config = pretrained.load_config(job.policy.model_name)
        episode_sets = [settings.dataset for settings in job.rollout_settings if settings.env.program]
        limit = max((length_limit(job, config, dataset) for dataset in episode_sets), key=lambda limit: limit.tokens)
        length = limit.tokens
        reason = f"as an episode may fill {limit.name}"
    elif not hub_sets:
        length = longest_sequence(job, ModelInfo.open(job.policy, finder))
        reason = "as the longest in the data may"
    else:
        length = PLANNED_LENGTH
        if isinstance(job, RolloutJob):
            stated = [dataset.setting("max_new_tokens") or 0 for dataset in job.data_sets]
            length += max(job.policy.generation.max_new_tokens or 0, *stated)
        reason = f"since {hub_sets[0]} is not read for an estimate"
    for model in job.models.values():
        try:
            model.with_length(length).check_budgets("set policy.max_total_sequence_length")
        except ValueError as error:
            raise UserError(f"{error}.") from None
    note = f"Sequences are taken to reach {length:,} tokens, {reason}. policy.max_total_sequence_length sets a limit."
    return job.model_copy(update={"policy": job.policy.with_length(length)}), [note]


def _config_to_simulate(config: PolicyConfig, layout: ClusterLayout) -> PolicyConfig:
    """Check a model's config. For a job on CPUs, change it so that the simulated GPU holds the tensors a CPU would."""
    check_optimizer(config.optimizer, config.section)
    check_backend(config, pretrained.load_config(config.model_name))
    if layout.on_gpus:
        return config
    precision = "float32" if config.precision == "auto" else config.precision
    # A CPU has fused kernels only in float32. They keep the same tensors for the backward as a GPU's.
    is_fused = config.fused_kernels and precision == "float32"
    return config.model_copy(update={"precision": precision, "fused_kernels": is_fused})


def _setup(job: Job, config: PolicyConfig, layout: ClusterLayout, gpu: Gpu) -> Setup:
    """Return what to simulate for one of the job's models."""
    is_policy = config.section == POLICY
    worker = WorkerSpec(config, with_reference=is_policy and job.needs_reference)
    setup = Setup(worker, gpu, layout.ranks, outputs=_outputs(job, config))
    if not isinstance(job, RolloutJob):
        return setup
    is_vllm = uses_vllm(job.policy.generation, layout.on_gpus)
    # Every model leaves the GPU to a colocated vLLM, but only the policy sends it weights.
    setup = replace(
        setup, shares_prefixes=config.sequence_packing.share_prefixes, offloads=layout.colocated and is_vllm
    )
    if not is_policy:
        return setup
    model_config = pretrained.load_config(config.model_name)
    check_generator(job.policy.generation, model_config, layout.on_gpus)
    return replace(setup, refits=True, stored_as=model_config if is_vllm else None)


def _outputs(job: Job, config: PolicyConfig) -> OutputSpec:
    """What the job's loop asks of a model's passes."""
    if config.scalar_output:
        return OutputSpec(names=(config.scalar_output,))
    if isinstance(job, DistillationJob) and not config.is_trained:
        return OutputSpec(names=("top_ids", "top_logprobs"), top=job.distillation.topk_logits_k)
    if isinstance(job, PolicyGradientJob):
        generation = job.policy.generation
        return OutputSpec(Sampling(generation.temperature, generation.top_k, generation.top_p), ("logprobs", "entropy"))
    return OutputSpec()


def _with_images(setup: Setup, image_size: tuple[int, int] | None) -> Setup:
    has_tower = takes_images(pretrained.load_config(setup.worker.config.model_name))
    return replace(setup, image_size=image_size) if has_tower else setup


def _simulate_models(setups: list[Setup]) -> dict[str, ModelUsage]:
    """Simulate the ranks of all models at the same time, and return what each model needs, by its name."""
    ranks_by_model = [_busiest_ranks(setup) for setup in setups]
    reports = iter(simulate([rank for ranks in ranks_by_model for rank in ranks]))
    return {
        setup.worker.config.section: ModelUsage(setup.worker.config, stages=[next(reports) for _ in ranks])
        for setup, ranks in zip(setups, ranks_by_model, strict=True)
    }


def _busiest_ranks(setup: Setup) -> list[Setup]:
    """One rank of each pipeline stage that may be the busiest.

    The first stage keeps the most activations, the last has the head, and another may have the most weights.
    """
    config = setup.worker.config
    stages = config.parallelism.pipeline
    candidates = {0, stages - 1}
    if stages > 2:
        model = pretrained.meta_model(pretrained.load_config(config.model_name))
        sizes = [sum(parameter.numel() for parameter in layer.parameters()) for layer in layers_of(model)]
        chunks = chunk_layers(config.megatron_cfg, len(sizes), config.section)  # dealt to the stages in turn
        by_stage = [sum(sizes[layer] for chunk in chunks[stage::stages] for layer in chunk) for stage in range(stages)]
        candidates.add(by_stage.index(max(by_stage)))
    return [replace(setup, rank=stage * setup.ranks // stages) for stage in sorted(candidates)]


def _as_text(job: Job, result: Estimate) -> Iterator[str]:
    verdict = "It fits" if result.fits else "It does not fit"
    yield f"{job.title} on {job.policy.model_name}, with {result.ranks} of {result.gpu}. {verdict}."
    yield f"The busiest rank needs {result.needed_gib:.1f} GiB of {result.memory_gib:.1f}:"
    for name, size in _breakdown(result).items():
        yield f"  {name:12}{size:7.1f}"
    yield f"Its start takes {result.start_gib:.1f} GiB, and it holds up to {result.host_gib:.1f} GiB on the host."
    for name, model in result.models.items():
        parts = ", ".join(f"{part} {size:.1f}" for part, size in model.parts_gib.items() if size)
        yield (
            f"The {name} model needs, in GiB: {parts}. Its microbatch of {model.microbatch_tokens:,} tokens takes "
            f"{model.flops / 1e12:,.1f} TFLOP."
        )
    if generator := result.generator:
        yield (
            f"A rank of the generator has {generator['weights_gib']:.1f} GiB of weights, and "
            f"{generator['cache_gib']:.1f} GiB of cache for {generator['cache_tokens']:,} tokens."
        )
    whose = "The policy's" if result.models else "A"
    yield (
        f"{whose} microbatch of {result.microbatch_tokens:,} tokens takes {result.flops / 1e12:,.1f} TFLOP, and moves "
        f"{result.other_bytes / 1e9:,.1f} GB besides."
    )
    if tower := result.tower:
        yield (
            f"The vision tower has {tower['weights_gib']:.1f} GiB of weights, and a rank's unsharded copies add "
            f"{tower['copies_gib']:.1f} GiB. An image has {tower['image_tokens']:,} tokens, and takes "
            f"{tower['image_gib']:.1f} GiB and {tower['flops'] / 1e12:,.1f} TFLOP in the tower."
        )
    yield from result.notes
    yield from result.advice
    yield "These figures are counted on a simulated GPU, not measured."


def _breakdown(result: Estimate) -> dict[str, float]:
    """The GiB that add up to `needed_gib`, by name.

    These are the parts of the peak in training, then any extra memory that the worker's start or a refit needs, and
    then the allowance for fragmentation and for each process's overhead.
    """
    peaks_at_start = result.start_gib + result.parts_gib.get("generator", 0) > result.peak_gib - 0.01
    remainder = {
        "start" if peaks_at_start else "refit": result.peak_gib - sum(result.parts_gib.values()),
        "allowance": result.needed_gib - result.peak_gib,
    }
    return result.parts_gib | {name: size for name, size in remainder.items() if size > 0.05}

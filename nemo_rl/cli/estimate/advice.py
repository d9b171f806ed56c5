"""What `nemo-rl estimate` advises for a job that does not fit. Each key is named in the section of its model."""

from collections.abc import Callable, Collection

from nemo_rl.cli.estimate.gpus import GIB
from nemo_rl.cli.estimate.usage import GpuUsage, ModelUsage
from nemo_rl.policy.batching import budget_sections
from nemo_rl.policy.config import PolicyConfig

_CLUSTER_KEYS = "cluster.num_nodes and cluster.gpus_per_node"


def advise(usage: GpuUsage) -> list[str]:
    """What to change for each thing that does not fit. Empty if the job fits."""
    generator, models = usage.generator, usage.models.values()
    advice = list(generator.advice) if generator else []
    generator_bytes = usage.resident_generator  # no change to the models frees these
    if generator and generator_bytes and usage.is_too_much(usage.peak) and generator.cache > usage.models_peak:
        # The generator's cache is to blame. The models are judged as if the cache were gone.
        advice = [generator.how_to_shrink]
        generator_bytes = generator.weights

    state = usage.state
    training_fits = not usage.is_too_much(state + usage.activations + generator_bytes)
    room_for_activations = usage.gpu.memory - usage.needed(state + generator_bytes)
    if training_fits:
        if usage.is_too_much(usage.refit):
            advice.append(
                f"A refit takes {usage.refit / GIB:.1f} GiB. Raise policy.generation.vllm_cfg.tensor_parallel_size, or "
                "use more ranks."
            )
    elif room_for_activations > state / 10:  # with less, hardly any microbatch would fit
        for model in _largest(models, size=lambda model: model.activations):
            advice += _on_images(model, room_for_activations) + _on_activations(model.config)
    else:
        advice += _on_state(usage, state, room_for_activations)

    # A start is to blame if it alone breaks a job whose training fits, or if it would fail without any activations.
    for model in models:
        excess = model.start - model.state
        if excess > (model.activations if training_fits else 0) and usage.is_too_much(state + excess + generator_bytes):
            advice.append(_on_start(model))
    return list(dict.fromkeys(advice))  # two models may share a key


def _largest(models: Collection[ModelUsage], size: Callable[[ModelUsage], int]) -> list[ModelUsage]:
    """The models that are worth shrinking, the largest first. Each has at least a quarter of the largest size."""
    ordered = sorted(models, key=size, reverse=True)
    return [model for model in ordered if 4 * size(model) >= size(ordered[0])]


def _on_images(model: ModelUsage, room_for_activations: int) -> list[str]:
    tower = model.busiest.tower
    if not tower or tower.peak <= room_for_activations / 2:
        return []
    return [
        f"One image takes {tower.peak / GIB:.1f} GiB in the {model.config.section} model's vision tower. Make the "
        "images smaller, through policy.processor_kwargs."
    ]


def _on_activations(config: PolicyConfig) -> list[str]:
    advice = []
    worker_section = "megatron_cfg" if config.megatron_cfg.enabled else "dtensor_cfg"
    if config.is_trained and not getattr(config, worker_section).activation_checkpointing:
        advice.append(
            f"Set {config.key(worker_section)}.activation_checkpointing=true, which costs a third more FLOPs."
        )
    sections = budget_sections(config, True)
    if not sections:
        return [*advice, f"Lower {config.key('train_micro_batch_size')}={config.train_micro_batch_size}."]
    token_budget = config.budget(config.is_trained, *sections)
    if token_budget > config.longest_row(sections[0]):
        batching_section = config.key("sequence_packing" if config.sequence_packing.enabled else "dynamic_batching")
        budget_key = "train_mb_tokens" if config.is_trained else "logprob_mb_tokens"
        return [*advice, f"Set {batching_section}.{budget_key} below {token_budget}."]
    length = f"{config.key('max_total_sequence_length')}={config.max_total_sequence_length}"
    return [*advice, f"Lower {length}, or raise {config.parallel_keys['context']}."]


def _on_state(usage: GpuUsage, state: int, room_for_activations: int) -> list[str]:
    layout = usage.layout
    configs = [model.config for model in _largest(usage.models.values(), size=lambda model: model.state)]
    on_dtensor = [config for config in configs if not config.megatron_cfg.enabled]
    remedies = [_on_megatron_parallelism(config) for config in configs if config.megatron_cfg.enabled]
    if on_dtensor:
        # Double the ranks until a rank's share of the state leaves a third of the usable memory for activations.
        usable = state + room_for_activations
        ranks = layout.ranks * 2
        while state * layout.ranks / ranks > usable * 2 / 3 and ranks < 2**16:
            ranks *= 2
        remedies.append(f"Try {ranks} ranks of the policy, through {_CLUSTER_KEYS}.")

    problem = f"Weights, gradients and the optimizer's state take {state / GIB:.1f} GiB on each of {layout.ranks} ranks"
    if usage.further_models:
        problem += f" ({', '.join(f'{name} {model.state / GIB:.1f}' for name, model in usage.models.items())})"
    advice = [" ".join([f"{problem}.", *remedies])]
    can_offload = [config for config in on_dtensor if layout.on_gpus and not config.dtensor_cfg.cpu_offload]
    if can_offload:
        advice.append(f"Or keep them in host memory, with {_turned_on('dtensor_cfg.cpu_offload', can_offload)}.")
    on_megatron = [config for config in configs if config.megatron_cfg.enabled and config.is_trained]
    can_move_optimizer = [config for config in on_megatron if not config.megatron_cfg.optimizer_cpu_offload]
    if can_move_optimizer and layout.on_gpus:
        switches = _turned_on("megatron_cfg.optimizer_cpu_offload", can_move_optimizer)
        advice.append(f"Or keep the optimizer in host memory, with {switches}.")
    if fully_trained := [config for config in configs if config.is_trained and not config.lora.enabled]:
        advice.append(f"Or train an adapter, with {_turned_on('lora.enabled', fully_trained)}.")
    return advice


def _on_start(model: ModelUsage) -> str:
    start = f"The {model.config.section} model's start takes {model.start / GIB:.1f} GiB on each rank"
    if model.config.megatron_cfg.enabled:
        return f"{start}. {_on_megatron_parallelism(model.config)}"
    return f"{start}, as it checks a float32 copy of its first layers. Use more ranks, through {_CLUSTER_KEYS}."


def _on_megatron_parallelism(config: PolicyConfig) -> str:
    """Advise more tensor or pipeline parallelism.

    More data-parallel ranks would not help much, because Megatron splits only the optimizer's state over them.
    """
    return f"Raise {config.parallel_keys['tensor']} or {config.parallel_keys['pipeline']}, on more GPUs."


def _turned_on(switch: str, configs: list[PolicyConfig]) -> str:
    return " and ".join(f"{config.key(switch)}=true" for config in configs)

"""From the config's batching keys to the planner's modes, one for each size of context-parallel group."""

from nemo_rl.packing.config import TokenBudgets
from nemo_rl.packing.plan import Dynamic, Fixed, Mode, Packed
from nemo_rl.policy.config import PolicyConfig
from nemo_rl.policy.worker import Capabilities

type Modes = dict[int, Mode]


def choose_modes(config: PolicyConfig, training: bool, capabilities: Capabilities) -> Modes:
    if config.sequence_packing.enabled and capabilities.can_pack:
        return packed_modes(config, training, config.sequence_packing.share_prefixes)
    if config.sequence_packing.enabled or config.dynamic_batching.enabled:
        return dynamic_modes(config, training, capabilities.max_positions)
    return fixed_modes(config)


def budget_sections(config: PolicyConfig, can_pack: bool) -> list[TokenBudgets]:
    """The config sections to read the token budget from. A model that cannot be packed still obeys packing's."""
    if config.sequence_packing.enabled and can_pack:
        return [config.sequence_packing]
    return [section for section in (config.dynamic_batching, config.sequence_packing) if section.enabled]


def packed_modes(config: PolicyConfig, training: bool, share_prefixes: bool) -> Modes:
    packing, parallel = config.sequence_packing, config.parallelism
    per_shard = config.budget(training, packing) // parallel.context
    return {
        size: Packed(per_shard * size, parallel.alignment * size, packing.algorithm, share_prefixes)
        for size in parallel.context_sizes
    }


def dynamic_modes(config: PolicyConfig, training: bool, max_positions: int | None) -> Modes:
    dynamic, parallel = config.dynamic_batching, config.parallelism
    budget = config.budget(training, *budget_sections(config, can_pack=False))
    may_stop_short = parallel.alignment * parallel.context == 1
    return {parallel.context: Dynamic(budget, config.alignment(dynamic), max_positions if may_stop_short else None)}


def fixed_modes(config: PolicyConfig) -> Modes:
    parallel = config.parallelism
    return {parallel.context: Fixed(config.train_micro_batch_size, parallel.alignment * parallel.context)}


def memory_advice(config: PolicyConfig) -> str:
    """Advise on running out of memory, naming the key that bounds a microbatch in this config."""
    name = "sequence_packing" if config.sequence_packing.enabled else "dynamic_batching"
    section, per_rank = getattr(config, name), config.sequence_packing.max_seqlen_per_dp_cp_rank
    if not section.enabled:
        keys = f"{config.key('train_micro_batch_size')}={config.train_micro_batch_size}"
    elif per_rank and name == "sequence_packing":
        keys = f"{config.key(name)}.max_seqlen_per_dp_cp_rank={per_rank}"
    elif section.train_mb_tokens == "auto":
        keys = f"{config.key(name)}.train_mb_tokens to a number below what auto found"
    else:
        keys = f"{config.key(name)}.train_mb_tokens={config.budget(True, section)}"
    if section.enabled and section.logprob_mb_tokens:
        keys += f" or .logprob_mb_tokens={section.logprob_mb_tokens}"
    return f"Lower {keys}, or use activation_checkpointing or more ranks."

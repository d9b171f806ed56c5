"""How large a microbatch may be: from the config's batching keys to the modes that the planner cuts a batch with.

The driver asks `Budget` for the modes of each pass. This file's functions also serve commands that plan without
workers, such as `nemo-rl pack` and `nemo-rl estimate`.
"""

from dataclasses import replace
from math import ceil, prod

import torch

from nemo_rl.batch import Batch
from nemo_rl.packing.config import TokenBudgets
from nemo_rl.packing.plan import KEYS_PER_TOKEN, Dynamic, Fixed, FlopsModel, Mode, Packed, Plan, plan, round_up
from nemo_rl.policy.config import PolicyConfig
from nemo_rl.policy.worker import Capabilities, ShardWork
from nemo_rl.runtime.protocol import WorkerGroup

# The planner's mode for each size of context-parallel group.
type Modes = dict[int, Mode]

# The range that `train_mb_tokens=auto` searches, in tokens per rank. Larger microbatches should be no faster.
FIRST_TRIAL_TOKENS = 256
MAX_AUTO_TOKENS_ON_CPU = 2048
MAX_AUTO_TOKENS_ON_GPU = 32_768


class Budget:
    """The token budget of a microbatch: configured, measured for `auto`, or lowered after running out of memory.

    Passes with and without gradients each have a budget, which the argument `training` selects.
    """

    def __init__(self, config: PolicyConfig, capabilities: Capabilities) -> None:
        self._config = config
        self._capabilities = capabilities
        self._sections = budget_sections(config, capabilities.can_pack)
        self.can_pack_images = True
        self._lowered: dict[bool, int] = {}  # the budgets that `lower` has set, by `training`

    @property
    def is_auto(self) -> bool:
        """Whether the budget is `auto`, and `measure` has yet to find it."""
        return self._config.stated_budget(True, *self._sections) == "auto"

    def modes(self, batch: Batch, training: bool) -> Modes:
        """Return the modes to plan this batch with.

        The budget grows to hold the batch's longest sequence if it was lowered, or if the config has no
        `max_total_sequence_length` to size it for.
        """
        config = self._config
        tokens = self._lowered.get(training)
        if tokens is None and self._sections and config.max_total_sequence_length is None:
            tokens = config.budget(training, *self._sections)
        if tokens is not None:
            config = config.with_budget(training, max(tokens, self._smallest_budget_for(batch)))
        if batch.images and not self.can_pack_images:
            return choose_modes(config, training, replace(self._capabilities, can_pack=False))
        return choose_modes(config, training, self._capabilities)

    def measure(self, workers: WorkerGroup) -> int:
        """Find and adopt the budget for `auto`, by trial passes. Return it.

        The size is doubled while twice the last trial's peak fits on every rank, so that no trial fails. That gives a
        power of two, which a rerun is likely to find again.
        """
        parallel = self._config.parallelism
        num_microbatches = parallel.pipeline + (workers.size > 1)  # enough to show what builds up over microbatches
        limit = MAX_AUTO_TOKENS_ON_GPU if self._capabilities.on_gpu else MAX_AUTO_TOKENS_ON_CPU
        tokens_per_rank = FIRST_TRIAL_TOKENS
        workers.call("trial", self.heavy(tokens_per_rank, num_microbatches))  # a warm-up, to allocate the gradients
        while tokens_per_rank < limit:
            trials = workers.call("trial", self.heavy(tokens_per_rank, num_microbatches))
            if any(2 * trial.peak > trial.room for trial in trials):
                break
            tokens_per_rank *= 2
        workers.call("forget_gradients")
        tokens = max(tokens_per_rank * parallel.context, self._config.longest_row(self._sections[0]))
        self._config = self._config.with_budget(True, tokens)
        return tokens

    def lower(self, batch: Batch, failed: Plan, training: bool) -> int | None:
        """Set the budget to half of the failed plan's largest microbatch, and return it.

        Returns None if the mode has no token budget, or if no smaller budget holds the batch's longest sequence.
        """
        if not self._sections:
            return None
        largest = max((prod(microbatch.shape) for microbatch in failed.microbatches), default=0)
        tokens = max(largest // 2, self._smallest_budget_for(batch))
        if tokens >= largest:
            return None
        self._lowered[training] = tokens
        return tokens

    def heavy(self, tokens_per_rank: int, num_microbatches: int) -> ShardWork:
        """Make worst-case microbatches for a memory trial.

        They need the most memory for their size: sequences are long, all tokens are targets, and many keys are shared.
        """
        parallel = self._config.parallelism
        tokens = self._aligned(tokens_per_rank * parallel.context)
        longest = min(self._config.planned_length, self._capabilities.max_positions or self._config.planned_length)
        # Each prompt gets KEYS_PER_TOKEN completions of two tokens, of which only the first is fed to the model.
        num_prompts = ceil(tokens / (longest - 2 + KEYS_PER_TOKEN))
        prompt_length = max(0, tokens // num_prompts - KEYS_PER_TOKEN)
        generator = torch.Generator().manual_seed(0)
        prompts = torch.randint(KEYS_PER_TOKEN, (num_prompts, prompt_length), generator=generator).tolist()
        sequences = [[*prompt, first_token, 0] for prompt in prompts for first_token in range(KEYS_PER_TOKEN)]
        batch = Batch.from_sequences(sequences, [[True] * len(sequence) for sequence in sequences])
        batch = batch.with_targets(loss_weight=torch.zeros(batch.num_targets))

        mode = choose_modes(self._config.with_budget(True, tokens), True, self._capabilities)[parallel.context]
        largest = plan(batch, {parallel.context: mode}, FlopsModel(), parallel.context).microbatches[0]
        return [(batch.select(largest.sequences), largest)] * parallel.microbatches(num_microbatches)

    def _smallest_budget_for(self, batch: Batch) -> int:
        """The smallest token budget that holds the batch's longest sequence."""
        return self._aligned(max(batch.fed_lengths.tolist(), default=1))

    def _aligned(self, tokens: int) -> int:
        return round_up(tokens, self._config.alignment(self._sections[0]))


def choose_modes(config: PolicyConfig, training: bool, capabilities: Capabilities) -> Modes:
    """The modes that the config asks for. A model that cannot be packed gets dynamic batching instead."""
    if config.sequence_packing.enabled and capabilities.can_pack:
        return packed_modes(config, training, config.sequence_packing.share_prefixes)
    if config.sequence_packing.enabled or config.dynamic_batching.enabled:
        return dynamic_modes(config, training, capabilities.max_positions)
    return fixed_modes(config)


def budget_sections(config: PolicyConfig, can_pack: bool) -> list[TokenBudgets]:
    """The config sections to read the token budget from, in order; none if microbatches have a fixed number of rows.

    A model that cannot be packed still obeys a budget under `sequence_packing`.
    """
    if config.sequence_packing.enabled and can_pack:
        return [config.sequence_packing]
    return [batching for batching in (config.dynamic_batching, config.sequence_packing) if batching.enabled]


def packed_modes(config: PolicyConfig, training: bool, share_prefixes: bool) -> Modes:
    """Modes that lay sequences end to end in one row. A context-parallel group's budget is proportional to its size."""
    packing = config.sequence_packing
    parallel = config.parallelism
    tokens_per_rank = config.budget(training, packing) // parallel.context
    return {
        size: Packed(tokens_per_rank * size, parallel.alignment * size, packing.algorithm, share_prefixes)
        for size in parallel.context_sizes
    }


def dynamic_modes(config: PolicyConfig, training: bool, max_positions: int | None) -> Modes:
    """Modes that make padded rows of similar length, under a token budget."""
    parallel = config.parallelism
    budget = config.budget(training, *budget_sections(config, can_pack=False))
    # Padding may stop at the model's last position, unless the parallel layout needs the aligned width.
    max_width = max_positions if parallel.alignment * parallel.context == 1 else None
    return {parallel.context: Dynamic(budget, config.alignment(config.dynamic_batching), max_width)}


def fixed_modes(config: PolicyConfig) -> Modes:
    """Modes that put `train_micro_batch_size` padded rows in each microbatch."""
    parallel = config.parallelism
    return {parallel.context: Fixed(config.train_micro_batch_size, parallel.alignment * parallel.context)}


def memory_advice(config: PolicyConfig) -> str:
    """What to tell a user whose worker ran out of memory. It names the key that bounds a microbatch in this config."""
    is_packing = config.sequence_packing.enabled
    batching = config.sequence_packing if is_packing else config.dynamic_batching
    prefix = config.key("sequence_packing" if is_packing else "dynamic_batching")
    per_rank = config.sequence_packing.max_seqlen_per_dp_cp_rank
    if not batching.enabled:
        keys = f"{config.key('train_micro_batch_size')}={config.train_micro_batch_size}"
    elif is_packing and per_rank:
        keys = f"{prefix}.max_seqlen_per_dp_cp_rank={per_rank}"
    elif batching.train_mb_tokens == "auto":
        keys = f"{prefix}.train_mb_tokens to a number below what auto found"
    else:
        keys = f"{prefix}.train_mb_tokens={config.budget(True, batching)}"
    if batching.enabled and batching.logprob_mb_tokens:
        keys += f" or .logprob_mb_tokens={batching.logprob_mb_tokens}"
    return f"Lower {keys}, or use activation_checkpointing or more ranks."

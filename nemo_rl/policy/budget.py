"""The token budget of a running policy: as configured, as measured for `auto`, or as lowered after a failure."""

from math import prod

import torch

from nemo_rl.batch import Batch
from nemo_rl.packing.plan import KEYS_PER_TOKEN, FlopsModel, Plan, plan, round_up
from nemo_rl.policy.batching import Modes, budget_sections, choose_modes
from nemo_rl.policy.config import PolicyConfig
from nemo_rl.policy.worker import Capabilities, ShardWork
from nemo_rl.runtime.protocol import WorkerGroup

# Tokens of one data shard. The limits are where a larger microbatch should no longer be faster.
FIRST_TRIAL, MOST_ON_A_CPU, MOST_ON_A_GPU = 256, 2048, 32_768


class Budget:
    def __init__(self, config: PolicyConfig, capabilities: Capabilities) -> None:
        self._config, self._capabilities = config, capabilities
        self._sections = budget_sections(config, capabilities.can_pack)
        self._lowered: dict[bool, int] = {}  # for passes that train, and for those that do not

    @property
    def is_auto(self) -> bool:
        return self._config.stated_budget(True, *self._sections) == "auto"

    def modes(self, batch: Batch, training: bool) -> Modes:
        config = self._config
        if lowered := self._lowered.get(training):
            config = config.with_budget(training, max(lowered, self._holding(batch)))
        elif self._sections and config.max_total_sequence_length is None:  # no limit has sized the budget
            config = config.with_budget(training, max(config.budget(training, *self._sections), self._holding(batch)))
        return choose_modes(config, training, self._capabilities)

    def measure(self, workers: WorkerGroup) -> int:
        """Find `auto`'s budget by doubling while twice the last peak fits on every rank, so that no trial fails.

        That gives a power of two, which a rerun is likely to find again.
        """
        parallel = self._config.parallelism
        count = parallel.pipeline + (workers.size > 1)  # so that what builds up over microbatches shows
        tokens, most = FIRST_TRIAL, MOST_ON_A_GPU if self._capabilities.on_gpu else MOST_ON_A_CPU
        workers.call("trial", self.heavy(tokens, count))  # it allocates the gradients, which stay
        while tokens < most and all(2 * t.peak <= t.room for t in workers.call("trial", self.heavy(tokens, count))):
            tokens *= 2
        workers.call("forget_gradients")
        tokens = max(tokens * parallel.context, self._config.longest_row(self._sections[0]))
        self._config = self._config.with_budget(True, tokens)
        return tokens

    def lower(self, batch: Batch, failed: Plan, training: bool) -> int | None:
        """Set the budget to half of the failed plan's largest microbatch. None if no smaller one holds the batch."""
        largest = max((prod(microbatch.shape) for microbatch in failed.microbatches), default=0)
        if not self._sections or (tokens := max(largest // 2, self._holding(batch))) >= largest:
            return None
        self._lowered[training] = tokens
        return tokens

    def _holding(self, batch: Batch) -> int:
        return self._aligned(max(batch.fed_lengths.tolist(), default=1))

    def _aligned(self, tokens: int) -> int:
        return round_up(tokens, self._config.alignment(self._sections[0]))

    def heavy(self, per_shard: int, count: int) -> ShardWork:
        """Make trial microbatches that need much memory: long sequences, all targets, and the most keys to gather."""
        parallel, longest = self._config.parallelism, self._config.planned_length
        context = parallel.context
        tokens, longest = self._aligned(per_shard * context), min(longest, self._capabilities.max_positions or longest)
        # Each group is a prompt with completions of two tokens, of which one is fed.
        groups = -(-tokens // (longest - 2 + KEYS_PER_TOKEN))
        shape = groups, max(0, tokens // groups - KEYS_PER_TOKEN)
        prompts = torch.randint(KEYS_PER_TOKEN, shape, generator=torch.Generator().manual_seed(0)).tolist()
        sequences = [[*prompt, first, 0] for prompt in prompts for first in range(KEYS_PER_TOKEN)]
        batch = Batch.from_sequences(sequences, [[True] * len(sequence) for sequence in sequences])
        batch = batch.with_targets(loss_weight=torch.zeros(batch.num_targets))
        mode = choose_modes(self._config.with_budget(True, tokens), True, self._capabilities)[context]
        largest = plan(batch, {context: mode}, FlopsModel(), context).microbatches[0]
        return [(batch.select(largest.sequences), largest)] * parallel.microbatches(count)

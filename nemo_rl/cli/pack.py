"""`nemo-rl pack`: what SFT would compute on this data. No weights are loaded and nothing is started."""

from collections import Counter
from collections.abc import Sequence
from itertools import groupby

import numpy as np
from transformers import PreTrainedTokenizerBase

from nemo_rl.algorithms.sft import SFTJob
from nemo_rl.base.streams import printable
from nemo_rl.client.model_info import ModelInfo
from nemo_rl.data.examples import Example, to_batch
from nemo_rl.data.order import Schedule
from nemo_rl.nn import pretrained
from nemo_rl.packing.plan import plan
from nemo_rl.policy.batching import dynamic_modes, fixed_modes, packed_modes
from nemo_rl.run.rows import describe, load_examples

MAX_PLANNED_STEPS = 200
_SHOWN_CHARACTERS = 1200  # of each stretch of the marked row


def run(job: SFTJob) -> None:
    model = ModelInfo.open(job.policy)
    examples = load_examples(job, model, {})
    describe(examples)
    _show_lengths(examples.train)
    seed = job.sft.seed if job.data.shuffle else None
    schedule = Schedule(examples.train, job.rows_per_step, job.loop.max_num_steps, job.sft.max_num_epochs, seed)
    _show_modes(job.model_copy(update={"policy": job.policy.with_length(examples.longest)}), model, schedule)
    print("\nThe first example, with its targets in ⟦ ⟧:")
    print(printable(_marked(examples.train[0], model.tokenizer), keep="\n\t"))


def _show_lengths(examples: Sequence[Example]) -> None:
    tally, targets = Counter[int](), 0
    for example in examples:
        tally.update(np.diff(example.offsets).tolist())
        targets += int(example.mask.sum())
    lengths, counts = np.array(sorted(tally.items())).T
    total, tokens = counts.sum(), (lengths * counts).sum()
    print(f"\n{len(examples):,} examples: {total:,} sequences, {tokens:,} tokens, {targets:,} targets.")
    median, p90, p99 = lengths[np.searchsorted(counts.cumsum(), np.array([0.5, 0.9, 0.99]) * total)]
    print(f"Length: least {lengths[0]:,}, median {median:,}, 90% {p90:,}, 99% {p99:,}, most {lengths[-1]:,}")
    width = -(-(lengths[-1] - lengths[0] + 1) // 10)
    bars = np.bincount((lengths - lengths[0]) // width, counts).astype(int)
    for start, count in zip(range(lengths[0], lengths[-1] + 1, width), bars, strict=True):
        print(f"{start:8,} to {start + width - 1:<8,}{count:10,}  {'#' * -(-40 * count // bars.max())}")


def _show_modes(job: SFTJob, model: ModelInfo, schedule: Schedule[Example]) -> None:
    config, cluster = job.policy, job.cluster
    modes = {
        "padded": fixed_modes(config),
        "dynamic": dynamic_modes(config, True, pretrained.max_positions(model.config)),
        "packed": packed_modes(config, True, share_prefixes=False),
        "packed, shared prefixes": packed_modes(config, True, share_prefixes=True),
    }
    nodes = cluster.num_nodes
    ranks = nodes * (cluster.gpus_per_node or 0) or cluster.cpu_ranks(nodes, config.parallelism.fewest_ranks)
    job.check_ranks([ranks])
    steps, flops = min(len(schedule), MAX_PLANNED_STEPS), pretrained.flops_model(model.config)
    totals = {name: np.zeros(3, dtype=int) for name in modes}
    for step in range(1, steps + 1):
        batch = to_batch(schedule.rows_of(step))
        for name, mode in modes.items():
            planned = plan(batch, mode, flops, config.parallelism.data_shards(ranks))
            totals[name] += planned.computed_tokens, planned.padding, len(planned.microbatches)
    print(f"\nIn {steps:,} of {len(schedule):,} steps, of {schedule.per_step} examples; ranks: {ranks}")
    print(f"{'mode':24}{'tokens computed':>16}{'padding':>9}{'microbatches':>14}{'against padded':>16}")
    for name, (tokens, padding, count) in totals.items():
        print(f"{name:24}{tokens:16,}{padding / tokens:9.1%}{count:14,}{tokens / totals['padded'][0]:16.0%}")


def _marked(example: Example, tokenizer: PreTrainedTokenizerBase) -> str:
    stretches = []
    for is_target, members in groupby(zip(example.ids.tolist(), example.mask, strict=True), lambda pair: pair[1]):
        text = str(tokenizer.decode([token for token, _ in members]))
        if len(text) > _SHOWN_CHARACTERS:
            text = f"{text[: _SHOWN_CHARACTERS // 2]} … {text[-_SHOWN_CHARACTERS // 2 :]}"
        stretches.append(f"⟦{text}⟧" if is_target else text)
    return "".join(stretches)

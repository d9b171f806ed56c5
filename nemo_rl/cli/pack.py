"""The `nemo-rl pack` command, which shows what SFT would compute on some data in each batching mode.

It also shows the lengths of the examples, and which tokens of the first example are targets. It loads no weights and
starts no workers.
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby
from math import ceil

import numpy as np
from transformers import PreTrainedTokenizerBase

from nemo_rl.algorithms.sft import SFTJob
from nemo_rl.base.streams import printable
from nemo_rl.checkpoint.model_finder import ModelFinder
from nemo_rl.client.model_info import ModelInfo
from nemo_rl.data.examples import Example, to_batch
from nemo_rl.data.schedule import Schedule
from nemo_rl.nn import pretrained
from nemo_rl.packing.plan import plan
from nemo_rl.policy.batching import dynamic_modes, fixed_modes, packed_modes
from nemo_rl.run.rows import describe, load_examples, new_schedule

MAX_PLANNED_STEPS = 200
_HISTOGRAM_BINS = 10
_LONGEST_BAR = 40  # characters
_SHOWN_CHARACTERS = 1200  # of each run of targets, or of other tokens, in the first example


@dataclass
class _Totals:
    """What one batching mode computes over the planned steps."""

    tokens: int = 0  # including the padding
    padding: int = 0
    microbatches: int = 0


def run(job: SFTJob) -> None:
    """Print the report for an SFT job's training data."""
    model = ModelInfo.open(job.policy, ModelFinder(with_weights=False))
    examples = load_examples(job, model)
    describe(examples)
    _show_lengths(examples.train)
    schedule = new_schedule(job, examples)
    _show_modes(job.model_copy(update={"policy": job.policy.with_length(examples.longest)}), model, schedule)
    print("\nThe first example, with its targets in ⟦ ⟧:")
    print(printable(_with_targets_marked(examples.train[0], model.tokenizer), keep="\n\t"))


def _show_lengths(examples: Sequence[Example]) -> None:
    """Print the totals, percentiles and a histogram of the sequences' lengths.

    An example may have several sequences.
    """
    count_by_length = Counter[int]()
    targets = 0
    images_by_placeholders = Counter[int]()
    for example in examples:
        images_by_placeholders.update(image.placeholders for images in example.images for image in images)
        count_by_length.update(np.diff(example.offsets).tolist())
        targets += int(example.mask.sum())
    lengths, counts = np.array(sorted(count_by_length.items())).T
    sequences = counts.sum()
    tokens = (lengths * counts).sum()
    print(f"\n{len(examples):,} examples: {sequences:,} sequences, {tokens:,} tokens, {targets:,} targets.")
    if images_by_placeholders:
        fewest, most = min(images_by_placeholders), max(images_by_placeholders)
        each = f"{most:,}" if fewest == most else f"{fewest:,} to {most:,}"
        print(f"{images_by_placeholders.total():,} images, of {each} placeholder tokens each.")

    shortest = lengths[0]
    longest = lengths[-1]
    median, p90, p99 = lengths[np.searchsorted(counts.cumsum(), np.array([0.5, 0.9, 0.99]) * sequences)]
    print(f"Length: least {shortest:,}, median {median:,}, 90% {p90:,}, 99% {p99:,}, most {longest:,}")

    bin_width = ceil((longest - shortest + 1) / _HISTOGRAM_BINS)
    bin_counts = np.bincount((lengths - shortest) // bin_width, weights=counts).astype(int)
    for start, count in zip(range(shortest, longest + 1, bin_width), bin_counts, strict=True):
        bar = "#" * ceil(_LONGEST_BAR * count / bin_counts.max())
        print(f"{start:8,} to {start + bin_width - 1:<8,}{count:10,}  {bar}")


def _show_modes(job: SFTJob, model: ModelInfo, schedule: Schedule[Example]) -> None:
    """Plan the job's first steps in each batching mode, and print a table of what each mode computes."""
    config = job.policy
    modes = {
        "padded": fixed_modes(config),
        "dynamic": dynamic_modes(config, True, pretrained.max_positions(model.config)),
        "packed": packed_modes(config, True, share_prefixes=False),
        "packed, shared prefixes": packed_modes(config, True, share_prefixes=True),
    }
    cluster = job.cluster
    if cluster.gpus_per_node:
        ranks = cluster.num_nodes * cluster.gpus_per_node
    else:
        ranks = cluster.cpu_ranks(cluster.num_nodes, config.parallelism.fewest_ranks)
    job.check_ranks([ranks])

    steps = min(len(schedule), MAX_PLANNED_STEPS)
    flops_model = pretrained.flops_model(model.config)
    totals = {name: _Totals() for name in modes}
    for step in range(1, steps + 1):
        batch = to_batch(schedule.rows_of(step))
        for name, mode in modes.items():
            planned = plan(batch, mode, flops_model, config.parallelism.data_shards(ranks))
            totals[name].tokens += planned.computed_tokens
            totals[name].padding += planned.padding
            totals[name].microbatches += len(planned.microbatches)

    print(f"\nIn {steps:,} of {len(schedule):,} steps, of {schedule.per_step} examples; ranks: {ranks}")
    print(f"{'mode':24}{'tokens computed':>16}{'padding':>9}{'microbatches':>14}{'against padded':>16}")
    for name, total in totals.items():
        padding_share = total.padding / max(total.tokens, 1)
        against_padded = total.tokens / max(totals["padded"].tokens, 1)
        print(f"{name:24}{total.tokens:16,}{padding_share:9.1%}{total.microbatches:14,}{against_padded:16.0%}")


def _with_targets_marked(example: Example, tokenizer: PreTrainedTokenizerBase) -> str:
    """Decode an example, with brackets around each run of target tokens, and each run of placeholders counted."""
    placeholder_ids = {image.placeholder_id for images in example.images for image in images}
    pieces = []
    tokens_with_mask = zip(example.ids.tolist(), example.mask, strict=True)
    for is_target, pairs in groupby(tokens_with_mask, key=lambda pair: pair[1]):
        text = ""
        for is_image, group in groupby((token for token, _ in pairs), key=placeholder_ids.__contains__):
            ids = list(group)
            text += f"{tokenizer.decode(ids[:1])}*{len(ids)}" if is_image else str(tokenizer.decode(ids))
        if len(text) > _SHOWN_CHARACTERS:
            text = f"{text[: _SHOWN_CHARACTERS // 2]} … {text[-_SHOWN_CHARACTERS // 2 :]}"
        pieces.append(f"⟦{text}⟧" if is_target else text)
    return "".join(pieces)

"""The part that measures the speed and the memory of packed SFT steps, for one shape."""

import math
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from statistics import median
from typing import Any

import numpy as np
import torch
from worker import SHAPES, TimedStep, random_batch, timed_step

import nemo_rl
from nemo_rl.batch import Batch, with_weights
from nemo_rl.cli.estimate.gpus import GIB
from nemo_rl.nn.device import matmul_rate
from report_parts.hardware import free_bytes, gib, peak_bytes, published_peak, required_device, reset_peak, tflops
from report_parts.models import count_weights, describe_kernels, random_model, start_policy
from report_parts.section import Context, Section, Sizes, Skipped

STATE_BYTES_PER_WEIGHT = 16  # a master weight, its gradient and AdamW's two moments, all in float32
HEADROOM = 0.1  # for fragmentation, and for the error of `Layout.needed_bytes`
ROWS_MULTIPLE = 8  # TRL needs a step's sequences to fill whole microbatches, which have up to this many rows


@dataclass(frozen=True)
class Layout:
    """The settings that trade speed for memory."""

    microbatch_tokens: int
    checkpointing: bool

    def settings(self, sizes: Sizes) -> dict[str, Any]:
        """Keys of the config's `policy` section."""
        return {
            "max_total_sequence_length": sizes.longest,
            "sequence_packing.train_mb_tokens": self.microbatch_tokens,
            "dtensor_cfg.activation_checkpointing": self.checkpointing,
            # A rate of 0 takes the same work. The weights then stay as they are, so TRL must find the same losses.
            "optimizer.kwargs.lr": 0.0,
        }

    def needed_bytes(self, shape: str) -> float:
        """Roughly the memory that a step takes.

        `nemo-rl estimate` itself is not asked, since it is under test, and a fault in it must not stop the measurement.
        """
        sizes = SHAPES[shape]
        hidden = sizes["hidden_size"]
        heads = sizes["num_attention_heads"] + sizes["num_key_value_heads"]
        # The bytes that backward needs for one token in one layer.
        layer = 2 * (4 * hidden + 3 * heads * sizes["head_dim"] + 3 * sizes["intermediate_size"])
        layers = sizes["num_hidden_layers"]
        per_token = 2 * hidden * layers + 2 * layer if self.checkpointing else layer * layers
        # The head has a chunk of logits, and further copies of its weight and gradient.
        head = min(GIB, 2 * self.microbatch_tokens * sizes["vocab_size"]) + 4 * hidden * sizes["vocab_size"]
        # On a GPU with room to spare, the worker also keeps a bfloat16 copy of the weights.
        state = (STATE_BYTES_PER_WEIGHT + (0 if self.checkpointing else 2)) * count_weights(shape)
        return (state + head + self.microbatch_tokens * per_token) * (1 + HEADROOM)


def choose_layout(shape: str, sizes: Sizes, free: int) -> Layout:
    """The layout that should be fastest among those that fit into `free` bytes. Raises `Skipped` if none does.

    Each microbatch has a fixed cost that grows with the model, so recomputing is preferred to small microbatches.
    """
    most = sizes.microbatch_tokens
    layouts = [Layout(most, False), Layout(most // 2, False)]
    layouts += [Layout(tokens, True) for tokens in (most, most // 2, most // 4) if tokens >= sizes.longest]
    for layout in layouts:
        if layout.needed_bytes(shape) <= free:
            return layout
    raise Skipped(
        f"It does not fit. The float32 weights, gradients and AdamW state take "
        f"{gib(STATE_BYTES_PER_WEIGHT * count_weights(shape))}, and a step about "
        f"{gib(layouts[-1].needed_bytes(shape))}, but {gib(free)} are free."
    )


def step_batches(shape: str, sizes: Sizes) -> Iterator[Batch]:
    """The batch of the warm-up step, and then those of the timed steps. They are the same at every call."""
    for seed in range(1 + sizes.timed_steps):
        batch = random_batch(sizes.step_tokens, sizes.longest, SHAPES[shape]["vocab_size"], seed)
        rows = len(batch) // ROWS_MULTIPLE * ROWS_MULTIPLE
        yield with_weights(batch.select(range(rows)), "token_mean")


def measure(section: Section, context: Context, shape: str) -> None:
    device = required_device(context)
    sizes = context.sizes
    layout = choose_layout(shape, sizes, free_bytes(device))
    policy = start_policy(random_model(context, shape), layout.settings(sizes))
    section.paragraph(
        f"SFT steps with AdamW on {count_weights(shape):,} random weights. A step has up to {sizes.step_tokens:,} "
        f"tokens in sequences of {sizes.longest // 4} to {sizes.longest:,}, and the second half of each is its "
        f"targets. Microbatches have {layout.microbatch_tokens:,} tokens, "
        f"{'with' if layout.checkpointing else 'without'} activation checkpointing. "
        f"The worker runs {describe_kernels(policy)}."
    )

    reset_peak(device)
    section.table("Step", "Seconds", "Tokens/s", "Loss", "Gradient norm")
    steps = []
    for index, batch in enumerate(step_batches(shape, sizes)):
        step = timed_step(policy.driver, batch, with_optimizer=True)
        steps.append(step)
        speed = f"{step.tokens_per_second:,.0f}"
        section.row(index or "Warm-up", f"{step.seconds:.3f}", speed, f"{step.loss:.4f}", f"{step.grad_norm:.4f}")
        if not (math.isfinite(step.loss) and math.isfinite(step.grad_norm or 0)):
            section.fail("A step's loss or gradient is not finite.")
            return
    peak = peak_bytes(device)
    section.record(f"steps of {shape}", {"steps": [asdict(step) for step in steps], "peak": peak})
    report_speed(section, device, steps[1:], peak)

    memory = _memory_of_heaviest_step(policy, device, shape, sizes, layout)
    section.record(f"memory of {shape}", {"settings": layout.settings(sizes), **memory})


def report_speed(section: Section, device: torch.device, steps: list[TimedStep], peak: int) -> None:
    tokens_per_second = median(step.tokens_per_second for step in steps)
    flops_per_second = median(step.flops_per_second for step in steps)
    published = published_peak(device)
    product = matmul_rate.__wrapped__(device, torch.bfloat16)  # not the cached value, as the GPU is now hot
    mfu = f"{flops_per_second / published:.1%} of {tflops(published)}" if published else "unknown"
    share = f"{flops_per_second / product:.1%} of {tflops(product)}"
    section.table("Tokens/s", "Model FLOP/s", "MFU", "Share of a matrix product's FLOP/s", "Peak memory")
    section.row(f"{tokens_per_second:,.0f}", tflops(flops_per_second), mfu, share, gib(peak))
    source = f"medians of the {len(steps)} timed steps" if len(steps) > 1 else "those of the one timed step"
    section.paragraph(
        f"The rates are {source}. A step's FLOPs are three times those of a forward through the layers, "
        "causal attention, and the head at the targets. Recomputation does not count. MFU is against the GPU's "
        "published peak. The share is against what this device reaches when it only multiplies two square matrices. "
        f"The memory is that of {'the tensors' if device.type == 'cuda' else 'the whole process'}."
    )
    if published:
        utilisation = f"MFU {mfu}"
    else:
        utilisation = f"{flops_per_second / product:.1%} of the FLOP/s that this device reaches in a matrix product"
    section.summarise(f"{tokens_per_second:,.0f} tokens/s, {utilisation}, peak {gib(peak)}")


def _memory_of_heaviest_step(
    policy: nemo_rl.Model, device: torch.device, shape: str, sizes: Sizes, layout: Layout
) -> dict[str, int]:
    """Measure the step that `nemo-rl estimate` simulates: full microbatches of the longest sequences, all targets."""
    rows = 2 * layout.microbatch_tokens // sizes.longest
    tokens = np.random.default_rng(0).integers(SHAPES[shape]["vocab_size"], size=(rows, sizes.longest))
    batch = Batch.from_sequences(tokens.tolist(), [[True] * sizes.longest] * rows)
    reset_peak(device)
    timed_step(policy.driver, with_weights(batch, "token_mean"), with_optimizer=True)
    if device.type != "cuda":
        return {"peak": peak_bytes(device)}
    free, total = torch.cuda.mem_get_info(device)
    outside_allocator = total - free - torch.cuda.memory_reserved(device)
    return {"peak": peak_bytes(device), "in_all": torch.cuda.max_memory_reserved(device) + outside_allocator}

"""The part that measures how fast `policy.sample` decodes with the transformers engine, for one shape."""

import time
from typing import Any

import numpy as np
import torch
from worker import SHAPES

import nemo_rl
from nemo_rl.cli.estimate.gpus import PROCESS_OVERHEAD
from nemo_rl.generation.paged.decoder import PagedDecoder
from nemo_rl.nn import memory
from report_parts.hardware import free_bytes, gib, peak_bytes, required_device, reset_peak
from report_parts.models import count_weights, random_model, start_policy
from report_parts.section import Context, Section, Sizes, Skipped

BYTES_PER_WEIGHT = 8  # the worker's float32 weight, its bfloat16 copy for a pass, and the engine's bfloat16 weight
CHECKED_SEQUENCES = 8  # of each batch, whose logprobs the trainer computes again
# Rounding grows through the layers of a deep random model, so this is looser than the limit for a trained model.
HIGHEST_PROB_ERROR = 1.15
DECODERS = {
    "paged": "which is the fast one",
    "general": "which calls the model's own forward and is slower than the paged one",
}


def needed_bytes(shape: str, sizes: Sizes, batch_size: int) -> int:
    """Roughly the memory that decoding takes. The KV cache counts twice, for its copies and the prefill's tensors."""
    model = SHAPES[shape]
    cache_per_token = 2 * 2 * model["num_hidden_layers"] * model["num_key_value_heads"] * model["head_dim"]
    cache = batch_size * (sizes.prompt_tokens + sizes.new_tokens) * cache_per_token
    return BYTES_PER_WEIGHT * count_weights(shape) + 2 * cache + PROCESS_OVERHEAD


def measure(section: Section, context: Context, shape: str) -> None:
    device = required_device(context)
    sizes = context.sizes
    free = free_bytes(device)
    fitting = [size for size in sizes.decoding_batches if needed_bytes(shape, sizes, size) <= free]
    if not fitting:
        needed = needed_bytes(shape, sizes, sizes.decoding_batches[0])
        raise Skipped(f"It does not fit. The worker and the engine need about {gib(needed)}, but {gib(free)} are free.")
    length = sizes.prompt_tokens + sizes.new_tokens
    settings = {"max_total_sequence_length": length, "generation.batch_size": max(fitting)}
    policy = start_policy(random_model(context, shape), settings)
    sampler = _TimedSampler(policy, sizes.prompt_tokens)
    start_seconds, _ = sampler.sample(batch_size=1, new_tokens=1)
    decoder = _decoder_name(policy)

    section.paragraph(
        f"`policy.sample` with the transformers engine, which starts and gets the weights in {start_seconds:.1f} "
        f"seconds. Each sequence has its own prompt of {sizes.prompt_tokens} tokens, and samples {sizes.new_tokens} "
        "more. The first call at a batch size is a warm-up. Tokens/s counts new tokens, and the time of a whole call. "
        "The time of a decoding step leaves the prompts out. The peak includes the worker's float32 weights."
    )
    section.paragraph(f"The engine runs the {decoder} decoder, {DECODERS[decoder]}.")
    section.table("Sequences", "Tokens/s", "ms for a decoding step", "Seconds of the warm-up", "Peak memory")
    samples = {}
    speeds = []
    for batch_size in fitting:
        memory.release(device)
        reset_peak(device)
        warm_up_seconds, _ = sampler.sample(batch_size, sizes.new_tokens)
        seconds, samples[batch_size] = sampler.sample(batch_size, sizes.new_tokens)
        # The first call for one token may prepare something, too.
        prefill_seconds = min(sampler.sample(batch_size, new_tokens=1)[0] for _ in range(2))
        step_milliseconds = 1000 * (seconds - prefill_seconds) / (sizes.new_tokens - 1)
        speed = f"{batch_size * sizes.new_tokens / seconds:,.0f}"
        section.row(batch_size, speed, f"{step_milliseconds:.2f}", f"{warm_up_seconds:.1f}", gib(peak_bytes(device)))
        speeds.append(f"{speed} at {batch_size}")
        section.summarise(f"Tokens/s of the {decoder} decoder, by the number of sequences: {'; '.join(speeds)}")
    for batch_size in sizes.decoding_batches[len(fitting) :]:
        needed = needed_bytes(shape, sizes, batch_size)
        section.paragraph(f"{batch_size} sequences do not fit. They need about {gib(needed)} of {gib(free)}.")
    _compare_with_trainer(section, policy, samples)


def _decoder_name(policy: nemo_rl.Model) -> str:
    """The key in `DECODERS` of the decoder that the engine has chosen. The engine starts with the first sample."""
    sampler: Any = policy._pool.generators[policy.name].sampler
    [is_paged] = sampler.engines.apply(lambda engine: isinstance(engine._decoder, PagedDecoder))
    return "paged" if is_paged else "general"


class _TimedSampler:
    """Samples from new random prompts at every call, so that no cache can serve them."""

    def __init__(self, policy: nemo_rl.Model, prompt_tokens: int) -> None:
        self._policy = policy
        self._prompt_tokens = prompt_tokens
        self._random = np.random.default_rng(0)

    def sample(self, batch_size: int, new_tokens: int) -> tuple[float, nemo_rl.Batch]:
        """Returns the seconds that the call took, and a few of its sequences from all over the batch."""
        prompts = self._random.integers(self._policy.vocab_size, size=(batch_size, self._prompt_tokens)).tolist()
        if torch.cuda.is_available():
            torch.cuda.synchronize()
        start = time.perf_counter()
        groups = self._policy.sample(prompts, max_new_tokens=new_tokens)  # the tokens are on the host when it returns
        seconds = time.perf_counter() - start
        if any(len(completion.tokens) != new_tokens for (completion,) in groups):
            raise RuntimeError(f"A completion does not have {new_tokens} tokens, though nothing can stop it.")
        stride = max(1, batch_size // CHECKED_SEQUENCES)
        return seconds, nemo_rl.Batch.from_completions(prompts[::stride], groups[::stride])


def _compare_with_trainer(section: Section, policy: nemo_rl.Model, samples: dict[int, nemo_rl.Batch]) -> None:
    """A decoder's speed means nothing if it computes something else. `samples` are by the size of their batch."""
    section.table("Sequences", "token_mult_prob_error against the trainer")
    for batch_size, batch in samples.items():
        logprobs = policy.forward(batch)["logprobs"]
        error = nemo_rl.losses.multiplicative_error(logprobs, batch.per_target["generation_logprobs"]).mean().item()
        section.row(batch_size, f"{error:.4f}")
        if not error <= HIGHEST_PROB_ERROR:
            section.fail(
                f"At {batch_size} sequences, token_mult_prob_error is {error:.3f}, above {HIGHEST_PROB_ERROR}."
            )

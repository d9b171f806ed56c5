"""Packed SFT on a lone policy worker, with random weights. It needs no Ray, no TRL and no download.

uv run benchmarks/worker.py [--shapes NAME ...] [--workers dtensor megatron] [--compile]
PYTHONPATH=. python benchmarks/worker.py    # with only torch, transformers, pydantic and psutil

FLOPs are those of the layers, causal attention and head, three times for a forward and a backward. Recomputation
does not count. Workers take turns, and the matmul rate is measured anew in each round.
"""

import argparse
import gc
import tempfile
import time
from statistics import median
from typing import Any

import numpy as np
import torch
from transformers import AutoConfig, AutoModelForCausalLM
from transformers.utils.logging import disable_progress_bar

from nemo_rl.algorithms.losses import negative_log_likelihood
from nemo_rl.batch import Batch, with_weights
from nemo_rl.nn.device import compute_dtype, local_device, matmul_rate
from nemo_rl.nn.sampling import Sampling
from nemo_rl.policy.backends import build_worker
from nemo_rl.policy.config import PolicyConfig
from nemo_rl.policy.driver import Policy
from nemo_rl.runtime.local import LocalGroup

SIZES = ("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads", "num_key_value_heads")
SIZES_OF = {  # then the size of a head and of the vocabulary
    "smollm2-135m": ("llama", (576, 1536, 30, 9, 3), 64, 49_152),
    "qwen3-0.6b": ("qwen3", (1024, 3072, 28, 16, 8), 128, 151_936),
    "llama-3.2-1b": ("llama", (2048, 8192, 16, 32, 8), 64, 128_256),
}
DEVICE = local_device()
ON_GPU = DEVICE.type == "cuda"


def save_random_model(shape: str, folder: str) -> int:
    """Returns the size of the vocabulary."""
    kind, sizes, head_dim, vocabulary = SIZES_OF[shape]
    settings: dict[str, Any] = dict(zip(SIZES, sizes, strict=True), head_dim=head_dim, vocab_size=vocabulary)
    config = AutoConfig.for_model(kind, **settings, tie_word_embeddings=True, max_position_embeddings=32_768)
    with DEVICE:
        AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
    return vocabulary


def random_batch(tokens: int, longest: int, vocabulary: int, seed: int) -> Batch:
    """Unequal lengths with nothing in common, and the second half of each as targets."""
    random, lengths = np.random.default_rng(seed), list[int]()
    while (left := tokens - sum(lengths)) > 1:
        lengths.append(min(left, int(random.integers(longest // 4, longest + 1))))
    sequences = [random.integers(vocabulary, size=length).tolist() for length in lengths]
    masks = [[position >= length // 2 for position in range(length)] for length in lengths]
    return with_weights(Batch.from_sequences(sequences, masks), "token_mean")


def timed_step(policy: Policy, batch: Batch, with_optimizer: bool) -> tuple[float, float]:
    """Tokens and FLOPs a second."""
    start = time.perf_counter()
    done = policy.forward_backward(batch, Sampling(), negative_log_likelihood)
    if with_optimizer:
        policy.step()
    if ON_GPU:
        torch.cuda.synchronize()
    seconds = time.perf_counter() - start
    if not with_optimizer:
        policy.workers.call("forget_gradients")
    return done.plan.computed_tokens / seconds, 3 * sum(done.plan.shard_flops) / seconds


def measure(shape: str, arguments: argparse.Namespace) -> None:
    with tempfile.TemporaryDirectory() as folder:
        vocabulary, policies = save_random_model(shape, folder), {}
        settings = {"model_name": folder, "compile": arguments.compile, "max_total_sequence_length": arguments.longest}
        settings["sequence_packing"] = {"train_mb_tokens": arguments.budget}
        for worker in arguments.workers:
            config = PolicyConfig.model_validate(settings | {"megatron_cfg": {"enabled": worker == "megatron"}})
            policies[worker] = Policy(LocalGroup(build_worker(config)), config)

    rates, rounds = [], {worker: list[tuple[float, float]]() for worker in policies}
    for seed in range(arguments.rounds + (warm_up := 2 if arguments.compile else 1)):
        batch = random_batch(arguments.tokens - 16 * seed, arguments.longest, vocabulary, seed)
        rates.append(matmul_rate.__wrapped__(DEVICE, compute_dtype("auto", DEVICE)))
        for worker, policy in policies.items():
            rounds[worker].append(timed_step(policy, batch, arguments.optimizer))
    for worker, results in rounds.items():
        speeds, flops = np.array(results[warm_up:]).T
        shares = flops / rates[warm_up:]
        print(
            f"{shape}, {worker}: {median(speeds):,.0f} tokens/s ({min(speeds):,.0f} to {max(speeds):,.0f}); "
            f"{median(shares):.0%} ({min(shares):.0%} to {max(shares):.0%}) of {median(rates) / 1e9:,.0f} GFLOP/s",
            flush=True,
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--shapes", nargs="+", choices=SIZES_OF, default=list(SIZES_OF))
    parser.add_argument("--workers", nargs="+", choices=["dtensor", "megatron"], default=["dtensor"])
    parser.add_argument("--tokens", type=int, default=65_536 if ON_GPU else 1024, help="of a step")
    parser.add_argument("--budget", type=int, default=16_384 if ON_GPU else 1024, help="tokens of a microbatch")
    parser.add_argument("--longest", type=int, default=4096 if ON_GPU else 320, help="tokens of a sequence")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--compile", action="store_true")
    parser.add_argument(
        "--optimizer", action=argparse.BooleanOptionalAction, default=ON_GPU, help="time its step too; default on a GPU"
    )
    arguments = parser.parse_args()
    disable_progress_bar()
    for shape in arguments.shapes:
        measure(shape, arguments)
        gc.collect()


if __name__ == "__main__":
    main()

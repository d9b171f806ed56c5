"""Time packed SFT steps on one policy worker, with random weights. This needs no Ray, no TRL and no download.

uv run benchmarks/worker.py [--shapes NAME ...] [--workers dtensor megatron] [--compile] [--profile]
PYTHONPATH=. python benchmarks/worker.py    # with only torch, transformers, pydantic and psutil

It prints tokens per second, and the step's FLOP/s as a share of those of a large square matrix product. A step's FLOPs
are three times those of a forward through the layers, causal attention and the head. Recomputation does not count.
The workers take turns, and the matrix product is timed again in each round, since a machine's speed drifts.
"""

import argparse
import gc
import tempfile
import time
from dataclasses import dataclass
from statistics import median
from typing import Any

import numpy as np
import torch
from torch.autograd import DeviceType
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedConfig
from transformers.utils.logging import disable_progress_bar

from nemo_rl.algorithms.losses import negative_log_likelihood
from nemo_rl.batch import Batch, with_weights
from nemo_rl.nn.device import compute_dtype, local_device, matmul_rate
from nemo_rl.nn.sampling import Sampling
from nemo_rl.policy.backends import build_worker
from nemo_rl.policy.config import PolicyConfig
from nemo_rl.policy.driver import Policy
from nemo_rl.runtime.local import LocalGroup

# The transformers config of each model whose shape is timed.
SHAPES: dict[str, dict[str, Any]] = {
    "smollm2-135m": {
        "model_type": "llama",
        "hidden_size": 576,
        "intermediate_size": 1536,
        "num_hidden_layers": 30,
        "num_attention_heads": 9,
        "num_key_value_heads": 3,
        "head_dim": 64,
        "vocab_size": 49_152,
    },
    "qwen3-0.6b": {
        "model_type": "qwen3",
        "hidden_size": 1024,
        "intermediate_size": 3072,
        "num_hidden_layers": 28,
        "num_attention_heads": 16,
        "num_key_value_heads": 8,
        "head_dim": 128,
        "vocab_size": 151_936,
    },
    "llama-3.2-1b": {
        "model_type": "llama",
        "hidden_size": 2048,
        "intermediate_size": 8192,
        "num_hidden_layers": 16,
        "num_attention_heads": 32,
        "num_key_value_heads": 8,
        "head_dim": 64,
        "vocab_size": 128_256,
    },
    "qwen3-4b": {
        "model_type": "qwen3",
        "hidden_size": 2560,
        "intermediate_size": 9728,
        "num_hidden_layers": 36,
        "num_attention_heads": 32,
        "num_key_value_heads": 8,
        "head_dim": 128,
        "vocab_size": 151_936,
    },
    "tiny": {
        "model_type": "qwen3",
        "hidden_size": 128,
        "intermediate_size": 256,
        "num_hidden_layers": 2,
        "num_attention_heads": 2,
        "num_key_value_heads": 1,
        "head_dim": 64,
        "vocab_size": 256,
    },
}
DEFAULT_SHAPES = ["smollm2-135m", "qwen3-0.6b", "llama-3.2-1b"]  # qwen3-4b needs 60 GiB before any activations
DEVICE = local_device()
ON_GPU = DEVICE.type == "cuda"


@dataclass(frozen=True)
class TimedStep:
    seconds: float
    tokens_per_second: float
    flops_per_second: float
    loss: float
    grad_norm: float | None  # None without the optimizer's step


def model_config(shape: str) -> PreTrainedConfig:
    return AutoConfig.for_model(**SHAPES[shape], tie_word_embeddings=True, max_position_embeddings=32_768)


def save_random_model(shape: str, folder: str) -> None:
    with DEVICE:
        AutoModelForCausalLM.from_config(model_config(shape), dtype=torch.bfloat16).save_pretrained(folder)


def start_policy(folder: str, worker: str, arguments: argparse.Namespace) -> Policy:
    config = PolicyConfig.model_validate(
        {
            "model_name": folder,
            "compile": arguments.compile,
            "fused_kernels": arguments.fused_kernels,
            "max_total_sequence_length": arguments.longest,
            "sequence_packing": {"train_mb_tokens": arguments.budget},
            "megatron_cfg": {"enabled": worker == "megatron"},
        }
    )
    policy = Policy(LocalGroup(build_worker(config)), config)
    if fallback := policy.capabilities.fallback or policy.capabilities.kernel_fallback:
        print(f"{worker} is not on its fast path: {fallback}")
    return policy


def random_batch(tokens: int, longest: int, vocab_size: int, seed: int) -> Batch:
    """Sequences of unequal lengths with no shared prefix. The second half of each is its targets."""
    generator = np.random.default_rng(seed)
    lengths = []
    remaining = tokens
    while remaining > 1:
        length = min(remaining, int(generator.integers(longest // 4, longest + 1)))
        lengths.append(length)
        remaining -= length
    sequences = [generator.integers(vocab_size, size=length).tolist() for length in lengths]
    masks = [(np.arange(length) >= length // 2).tolist() for length in lengths]
    return with_weights(Batch.from_sequences(sequences, masks), "token_mean")


def timed_step(policy: Policy, batch: Batch, with_optimizer: bool) -> TimedStep:
    start = time.perf_counter()
    result = policy.forward_backward(batch, Sampling(), negative_log_likelihood)
    grad_norm = policy.step().grad_norm if with_optimizer else None
    if ON_GPU:
        torch.cuda.synchronize()
    seconds = time.perf_counter() - start
    if not with_optimizer:
        policy.workers.call("forget_gradients")
    return TimedStep(
        seconds=seconds,
        tokens_per_second=result.plan.computed_tokens / seconds,
        flops_per_second=3 * sum(result.plan.shard_flops) / seconds,
        loss=result.loss,
        grad_norm=grad_norm,
    )


def print_profile(policy: Policy, batch: Batch, with_optimizer: bool) -> None:
    """Profile one step, and list the operators that take the most time on the device."""
    with torch.profiler.profile() as profile:
        timed_step(policy, batch, with_optimizer)
    operators = [event for event in profile.key_averages() if event.device_type == DeviceType.CPU]
    milliseconds = {
        operator.key: (operator.self_device_time_total if ON_GPU else operator.self_cpu_time_total) / 1000
        for operator in operators
    }
    total = sum(milliseconds.values())
    print(f"  {total:8.1f} ms in all operators")
    for name in sorted(milliseconds, key=milliseconds.__getitem__, reverse=True)[:24]:
        print(f"  {milliseconds[name]:8.1f} ms {milliseconds[name] / total:4.0%}  {name}")


def measure(shape: str, arguments: argparse.Namespace) -> None:
    with tempfile.TemporaryDirectory() as folder:
        save_random_model(shape, folder)
        policies = {worker: start_policy(folder, worker, arguments) for worker in arguments.workers}

    warm_up_rounds = 2 if arguments.compile else 1  # the compiler builds again for the second size that it sees
    matmul_rates = []
    speeds: dict[str, list[TimedStep]] = {worker: [] for worker in policies}
    for round_index in range(warm_up_rounds + arguments.rounds):
        tokens = arguments.tokens - 16 * round_index  # real batches differ in size too
        batch = random_batch(tokens, arguments.longest, SHAPES[shape]["vocab_size"], seed=round_index)
        matmul_rates.append(matmul_rate.__wrapped__(DEVICE, compute_dtype("auto", DEVICE)))  # not the cached value
        for worker, policy in policies.items():
            speeds[worker].append(timed_step(policy, batch, arguments.optimizer))

    for worker, policy in policies.items():
        timed_speeds = speeds[worker][warm_up_rounds:]
        timed_rates = matmul_rates[warm_up_rounds:]
        token_rates = [speed.tokens_per_second for speed in timed_speeds]
        shares = [speed.flops_per_second / rate for speed, rate in zip(timed_speeds, timed_rates, strict=True)]
        print(
            f"{shape}, {worker}: {median(token_rates):,.0f} tokens/s "
            f"({min(token_rates):,.0f} to {max(token_rates):,.0f}); "
            f"{median(shares):.0%} ({min(shares):.0%} to {max(shares):.0%}) "
            f"of {median(matmul_rates) / 1e9:,.0f} GFLOP/s",
            flush=True,
        )
        if arguments.profile:
            print_profile(policy, batch, arguments.optimizer)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--shapes", nargs="+", choices=SHAPES, default=DEFAULT_SHAPES)
    parser.add_argument("--workers", nargs="+", choices=["dtensor", "megatron"], default=["dtensor"])
    parser.add_argument("--tokens", type=int, default=65_536 if ON_GPU else 1024, help="tokens of a step")
    parser.add_argument("--budget", type=int, default=16_384 if ON_GPU else 1024, help="tokens of a microbatch")
    parser.add_argument("--longest", type=int, default=4096 if ON_GPU else 320, help="tokens of a sequence")
    parser.add_argument("--rounds", type=int, default=3, help="timed steps of each worker")
    parser.add_argument("--compile", action="store_true", help="set policy.compile")
    parser.add_argument(
        "--fused-kernels", action=argparse.BooleanOptionalAction, default=True, help="set policy.fused_kernels"
    )
    parser.add_argument(
        "--optimizer",
        action=argparse.BooleanOptionalAction,
        default=ON_GPU,
        help="time the optimizer's step too; the default on a GPU",
    )
    parser.add_argument("--profile", action="store_true", help="also list the slowest operators of one step")
    arguments = parser.parse_args()
    disable_progress_bar()
    for shape in arguments.shapes:
        measure(shape, arguments)
        gc.collect()  # frees the workers of this shape


if __name__ == "__main__":
    main()

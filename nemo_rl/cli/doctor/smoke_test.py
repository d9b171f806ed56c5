"""The smoke test of `nemo-rl doctor`: train a tiny model for a step on real workers, and refit a generator with it."""

import asyncio
from contextlib import closing
from typing import Any, cast

import numpy as np
import torch
import torch.distributed as dist
from transformers import AutoConfig, AutoModelForCausalLM
from transformers.utils.logging import disable_progress_bar

from nemo_rl.algorithms.losses import negative_log_likelihood
from nemo_rl.batch import Batch, with_weights
from nemo_rl.errors import UserError, first_line
from nemo_rl.generation.backends import EngineSpec, engine_spec
from nemo_rl.generation.config import GenerationConfig
from nemo_rl.generation.protocol import Request, Stops
from nemo_rl.generation.sampler import Sampler
from nemo_rl.generation.weight_sync.sync import WeightSync, connect_weight_sync
from nemo_rl.nn import memory, pretrained
from nemo_rl.nn.config import LoRAConfig
from nemo_rl.nn.sampling import Sampling
from nemo_rl.policy.backends import WorkerSpec
from nemo_rl.policy.config import OptimizerConfig, PolicyConfig
from nemo_rl.policy.driver import Policy
from nemo_rl.policy.worker import PolicyWorker
from nemo_rl.runtime.config import ClusterConfig
from nemo_rl.runtime.layout import plan_layout
from nemo_rl.runtime.protocol import Runtime, WorkerGroup
from nemo_rl.runtime.start import open_runtime

PROMPT = list(range(1, 9))
NEW_TOKENS = 8
# The limit on the mean absolute difference between the generator's logprobs and the policy's. Rounding gives less than
# this, and the weights from before the step give several times more.
TOLERANCE = 0.1
# The start includes vLLM's compilation and its capture of CUDA graphs.
_CLUSTER = ClusterConfig(start_timeout_seconds=900, call_timeout_seconds=120, max_restarts=0)


def save_tiny_model(folder: str) -> None:
    """Write a two-layer Llama with seeded random weights."""
    config = AutoConfig.for_model(
        "llama",
        hidden_size=128,
        intermediate_size=256,
        num_attention_heads=2,
        num_key_value_heads=1,
        num_hidden_layers=2,
        vocab_size=256,
    )
    disable_progress_bar()
    with torch.random.fork_rng([]):
        torch.manual_seed(0)
        AutoModelForCausalLM.from_config(config).save_pretrained(folder)


def run_smoke_test(
    folder: str, gpus: int, generation: GenerationConfig, with_lora: bool = False
) -> dict[str, str | None]:
    """Run the stages `start`, `collective`, `refit` and `sleep` in turn on Ray, until one fails.

    `sleep` runs only if the generator shares the policy's GPUs.

    Args:
        folder: The model that `save_tiny_model` wrote.
        gpus: How many of this machine's GPUs to use. With 0, the test runs on the CPU.
        generation: The generator's settings, which choose the engine and the transport.
        with_lora: Whether the policy trains an adapter.

    Returns:
        For each stage that was reached, what went wrong, or None if it passed.
    """
    faults: dict[str, str | None] = {"start": None}
    layout = plan_layout(_CLUSTER, [gpus], generation=generation)
    adapter = LoRAConfig(enabled=with_lora)
    config = PolicyConfig(model_name=folder, lora=adapter, optimizer=OptimizerConfig(kwargs={"lr": 5e-3}))
    no_stops = Stops(frozenset(), [], cast(Any, None))
    try:
        model = pretrained.load_config(folder)
        spec = engine_spec(generation, gpus > 0, folder, model, "auto", no_stops, 64, has_policy=True, adapter=adapter)
        with open_runtime(_CLUSTER, layout) as runtime:
            ranks, engines = _start_workers(runtime, config, spec)
            policy = Policy(ranks, config)
            sync = connect_weight_sync(ranks, engines, spec, _CLUSTER.max_restarts, report=print)
            with closing(Sampler(engines, layout.replica_size)) as sampler, closing(engines):
                faults["collective"] = None
                expected_sum = sum(range(1, ranks.size + 1))
                if set(ranks.apply(_all_reduce)) != {expected_sum}:
                    raise UserError("A sum over the ranks is wrong.")

                faults["refit"] = None
                free_while_generating = _refit_and_compare(policy, sampler, sync, version=1)

                if sync.shares_gpus:
                    faults["sleep"] = None
                    if gpus and ranks.apply(_free_bytes)[0] <= free_while_generating:
                        raise UserError("Sleep freed no memory.")
                    _refit_and_compare(policy, sampler, sync, version=2)
    except Exception as error:
        failed_stage = list(faults)[-1]
        faults[failed_stage] = str(error) if isinstance(error, UserError) else first_line(error)
    return faults


def _start_workers(runtime: Runtime, config: PolicyConfig, spec: EngineSpec) -> tuple[WorkerGroup, WorkerGroup]:
    """Start the policy's ranks and its engines, in the order that a run does."""
    ranks = runtime.start_model("policy", WorkerSpec(config), build=False)
    engines = runtime.start_engines("policy", spec)
    if spec.shares_gpus:  # vLLM measures the free memory as it starts, so nothing else may be starting on its GPUs
        engines.wait_until_built()
        engines.call("sleep")
    ranks.build()
    ranks.wait_until_built()
    engines.wait_until_built()
    return ranks, engines


def _refit_and_compare(policy: Policy, sampler: Sampler, sync: WeightSync, version: int) -> int:
    """Train for a step, refit, and raise `UserError` unless the generator's logprobs then match the policy's.

    Returns the bytes that were free on the first rank's device while the generator was awake.
    """
    mask = [False] * len(PROMPT) + [True] * NEW_TOKENS
    taught_token = 100 * version  # each step teaches another token, so that stale weights show
    batch = Batch.from_sequences([PROMPT + [taught_token] * NEW_TOKENS], [mask])
    policy.forward_backward(with_weights(batch, "token_mean"), Sampling(), negative_log_likelihood)
    policy.step()

    sync.to_generator(version)
    request = Request(np.array(PROMPT, np.int32), Sampling(), NEW_TOKENS, seed=version)
    completion = asyncio.run(sampler.sample(request))
    free_bytes = policy.workers.apply(_free_bytes)[0]
    if sync.shares_gpus:
        sync.to_policy()

    sampled = Batch.from_sequences([PROMPT + completion.tokens.tolist()], [mask])
    expected = policy.logprobs(sampled, Sampling())
    difference = np.abs(expected.numpy() - completion.logprobs).mean()
    if np.isnan(difference) or difference > TOLERANCE:
        raise UserError(f"The generator's logprobs differ from the policy's by {difference:.2g}.")
    return free_bytes


def _all_reduce(worker: PolicyWorker) -> int:
    """Sum rank + 1 over the ranks, in a 16 MiB tensor. Returns the sum, or -1 if the elements disagree."""
    values = torch.full((2**22,), dist.get_rank() + 1.0, device=worker.device)
    dist.all_reduce(values)
    return int(values[0]) if values.min() == values.max() else -1


def _free_bytes(worker: PolicyWorker) -> int:
    return memory.free_bytes(worker.device)

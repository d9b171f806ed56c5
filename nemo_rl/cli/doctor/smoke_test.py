"""A step and a refit of a tiny model on real workers, to see whether this machine can run them."""

import asyncio
from collections.abc import Callable
from typing import Any, cast

import numpy as np
import torch
import torch.distributed as dist
from transformers import AutoConfig, AutoModelForCausalLM
from transformers.utils.logging import disable_progress_bar

from nemo_rl.algorithms.losses import negative_log_likelihood
from nemo_rl.algorithms.weights import with_weights
from nemo_rl.batch import Batch
from nemo_rl.client.workers import Workers, start_workers
from nemo_rl.errors import UserError, first_line
from nemo_rl.generation.backends import engine_spec
from nemo_rl.generation.config import GenerationConfig
from nemo_rl.generation.protocol import Request
from nemo_rl.generation.stops import Stops
from nemo_rl.nn import memory, pretrained
from nemo_rl.nn.config import LoRAConfig
from nemo_rl.nn.sampling import Sampling
from nemo_rl.policy.backends import WorkerSpec
from nemo_rl.policy.config import OptimizerConfig, PolicyConfig
from nemo_rl.policy.driver import Policy
from nemo_rl.runtime.config import ClusterConfig
from nemo_rl.runtime.layout import plan_layout
from nemo_rl.runtime.ray.group import ActorGroup

PROMPT, NEW_TOKENS = list(range(1, 9)), 8
TOLERANCE = 0.1  # of the mean logprob. Rounding gives less, and the weights before the step several times more
# The start includes vLLM's compilation and its capture of CUDA graphs.
_CLUSTER = ClusterConfig(start_timeout_seconds=900, call_timeout_seconds=120, max_restarts=0)


def save_tiny_model(folder: str) -> None:
    sizes = {"hidden_size": 128, "intermediate_size": 256, "num_attention_heads": 2, "num_key_value_heads": 1}
    config = AutoConfig.for_model("llama", **sizes, num_hidden_layers=2, vocab_size=256)
    disable_progress_bar()
    with torch.random.fork_rng([]):
        torch.manual_seed(0)
        AutoModelForCausalLM.from_config(config).save_pretrained(folder)


def rehearse(folder: str, gpus: int, generation: GenerationConfig, with_lora: bool = False) -> dict[str, str | None]:
    """Return the fault, or None, of each stage that was reached: `start`, `collective`, `refit` and `sleep`."""
    faults: dict[str, str | None] = {"start": None}
    shape = plan_layout(_CLUSTER, [gpus], generation=generation)
    adapter = LoRAConfig(enabled=with_lora)
    config = PolicyConfig(model_name=folder, lora=adapter, optimizer=OptimizerConfig(kwargs={"lr": 5e-3}))
    stops = Stops(frozenset(), [], cast(Any, None))
    try:
        model = pretrained.load_config(folder)
        engine = engine_spec(generation, gpus > 0, folder, model, "auto", stops, 64, has_policy=True, adapter=adapter)
        with start_workers(shape, WorkerSpec(config), engine, _CLUSTER) as workers:
            policy, ranks = Policy(workers.policy, config), cast(ActorGroup, workers.policy)
            faults["collective"] = None
            if set(_on_each(ranks, _sum_of_ranks)) != {sum(range(1, ranks.size + 1))}:
                raise UserError("A sum over the ranks is wrong.")
            faults["refit"] = None
            free = _refit_and_compare(workers, policy, 1)
            if workers.sync.shares_gpus:
                faults["sleep"] = None
                if gpus and _on_each(ranks, _free_bytes)[0] <= free:
                    raise UserError("Sleep freed no memory.")
                _refit_and_compare(workers, policy, 2)
    except Exception as error:
        faults[list(faults)[-1]] = str(error) if isinstance(error, UserError) else first_line(error)
    return faults


def _refit_and_compare(workers: Workers, policy: Policy, version: int) -> int:
    """Returns the bytes that were free while the generator had the GPU."""
    taught = [[*PROMPT, *[100 * version] * NEW_TOKENS]]
    mask = [[False] * len(PROMPT) + [True] * NEW_TOKENS]
    batch = with_weights(Batch.from_sequences(taught, mask), "token_mean")
    policy.forward_backward(batch, Sampling(), negative_log_likelihood)
    policy.step()
    workers.sync.to_generator(version)
    request = Request(np.array(PROMPT, np.int32), Sampling(), NEW_TOKENS, seed=version)
    completion = asyncio.run(workers.sampler.sample(request))
    free = _on_each(cast(ActorGroup, workers.policy), _free_bytes)[0]
    if workers.sync.shares_gpus:
        workers.sync.to_policy()
    expected = policy.logprobs(Batch.from_sequences([[*PROMPT, *completion.tokens.tolist()]], mask), Sampling())
    if not (error := np.abs(expected.numpy() - completion.logprobs).mean()) <= TOLERANCE:
        raise UserError(f"The generator's logprobs differ from the policy's by {error:.2g}.")
    return free


def _on_each(ranks: ActorGroup, function: Callable[..., int]) -> list[int]:
    return ranks.gather({rank: ranks.submit(rank, function) for rank in range(ranks.size)}, "check")


def _sum_of_ranks(worker: Any, state: object) -> int:
    values = torch.full((2**22,), dist.get_rank() + 1.0, device=worker.device)
    dist.all_reduce(values)
    return int(values[0]) if values.min() == values.max() else -1


def _free_bytes(worker: Any, state: object) -> int:
    return memory.free_bytes(worker.device)

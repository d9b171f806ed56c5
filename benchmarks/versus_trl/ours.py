"""Our side."""

import json
import math
import os
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from functools import cache, partial
from pathlib import Path
from typing import Any

import psutil
import torch
from limit import Rollout, flops_of_a_step, square_product_rate
from transformers import AutoTokenizer
from work import Pair, Result, Step, WholeStep, peak_mib, reset_peak

from nemo_rl.algorithms.advantages import GroupRelative
from nemo_rl.algorithms.loss_config import LossConfig
from nemo_rl.algorithms.losses import ClippedLoss, PairLoss, negative_log_likelihood
from nemo_rl.batch import Batch, Loss, with_weights
from nemo_rl.client.coupled_losses import train_on_whole_episodes
from nemo_rl.data.examples import Example
from nemo_rl.data.pairs import pair_batch
from nemo_rl.nn.outputs import OutputSpec
from nemo_rl.nn.sampling import Sampling
from nemo_rl.policy.backends import build_worker
from nemo_rl.policy.config import PolicyConfig
from nemo_rl.policy.driver import Policy
from nemo_rl.runtime.config import CPU_SETTINGS
from nemo_rl.runtime.local import LocalGroup

CHECKOUT = Path(__file__).resolve().parents[2]


def _config(model: str, **settings: Any) -> PolicyConfig:
    return PolicyConfig.model_validate({"model_name": model, "optimizer": {"kwargs": {"lr": 0.0}}, **settings})


@cache
def _workers(model: str) -> LocalGroup:
    return LocalGroup(build_worker(_config(model)))


def update(model: str, step: Step, skip: bool = True, one_row: bool = False, **settings: Any) -> Result:
    """With `one_row`, a microbatch has at most the tokens of the longest sequence."""
    pairs = list(zip(step.prompts, step.completions, strict=True))
    if one_row:
        longest = max(len(prompt + reply) for prompt, reply in pairs)
        settings = {"max_total_sequence_length": longest, "sequence_packing": {"train_mb_tokens": longest}}
    policy = Policy(_workers(model), _config(model, **settings))
    reset_peak()
    start = time.perf_counter()
    batch = Batch.from_sequences([p + c for p, c in pairs], [[0] * len(p) + [1] * len(c) for p, c in pairs])
    batch = with_weights(batch, "token_mean")
    loss: Loss = negative_log_likelihood
    if step.rewards:
        advantages = torch.cat([GroupRelative()(group) for group in torch.tensor(step.rewards).split(step.group_size)])
        batch, loss = batch.with_targets(advantage=batch.spread(advantages)), (clipped := ClippedLoss(LossConfig()))
        batch = batch.select(clipped.sequences_with_gradient(batch)) if skip else batch
    value = policy.forward_backward(batch, Sampling(), loss).loss
    norm = policy.step().grad_norm
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    return Result(time.perf_counter() - start, peak_mib(), value, norm)


def dpo(model: str, pairs: list[Pair]) -> Result:
    """With the reference's forward, which a run does once for each pair. The targets are those that TRL takes."""
    render: Any = partial(AutoTokenizer.from_pretrained(model).apply_chat_template, return_dict=False)
    examples = []
    for pair in pairs:
        prompt = len(render(pair["prompt"], add_generation_prompt=True))
        both = (render(pair["prompt"] + pair[side]) for side in ("chosen", "rejected"))
        examples.append(Example.joined([Example.of(ids, [n >= prompt for n in range(len(ids))]) for ids in both]))
    longest = max(example.longest for example in examples)
    policy = Policy(_workers(model), _config(model, max_total_sequence_length=longest))
    reset_peak()
    start, batch = time.perf_counter(), pair_batch(examples)
    batch = batch.with_sequences(reference=batch.sequence_sums(policy.logprobs(batch, Sampling()).double()))
    loss = PairLoss(beta=0.05)
    value = train_on_whole_episodes(policy, with_weights(batch, "sequence_sum"), OutputSpec(), loss, loss).loss
    norm = policy.step().grad_norm
    return Result(time.perf_counter() - start, peak_mib(), value, norm)


def whole_steps(model: str, seed: int, job: WholeStep, steps: int, checkout: Path = CHECKOUT) -> Result:
    """The example script, timed by when its lines of metrics appear. The first step is not counted.

    Memory is the sum over all of the job's processes, so what two of them share counts twice.
    """
    with tempfile.TemporaryDirectory() as folder:
        settings = [f"policy.model_name={model}", f"grpo.seed={seed}", f"grpo.max_num_steps={steps + 1}"]
        settings += ["grpo.val_period=0", "checkpointing.enabled=false", f"logger.log_dir={folder}"]
        settings += ["policy.generation.backend=transformers"]  # as TRL does, also on a GPU
        command = [sys.executable, "examples/run_grpo.py", *settings, *job.overrides]
        environment = {name: value for name, value in os.environ.items() if name not in CPU_SETTINGS}
        environment["PYTHONPATH"] = str(checkout)
        process = psutil.Popen(command, cwd=checkout, env=environment, stdout=subprocess.DEVNULL)
        ends, peak = _watch(process, Path(folder, "metrics.jsonl"))
        if process.returncode or len(ends) != steps + 1:
            raise RuntimeError(f"the job logged {len(ends)} steps and ended with status {process.returncode}")
        rollouts = [] if job.has_images else _rollouts_by_step(model, Path(folder, "rollouts.jsonl"))[1:]
    seconds = ends[-1] - ends[0]
    peak = math.nan if torch.cuda.is_available() else peak
    if job.has_images:  # `limit.py` counts no tower
        return Result(seconds / steps, peak)
    return Result(
        seconds / steps, peak, flops=flops_of_a_step(model, rollouts), square_product_rate=square_product_rate()
    )


def _watch(process: psutil.Popen, metrics: Path) -> tuple[list[float], float]:
    """Wait for a job. Returns when each step ended, and the peak of its processes' memory in MiB."""
    ends: list[float] = []
    family: list[psutil.Process] = []
    peak = 0.0
    while process.poll() is None:
        time.sleep(0.05)
        if metrics.exists() and metrics.read_text().count("\n") > len(ends):
            ends.append(metrics.stat().st_mtime)
            family = family or [process, *process.children(recursive=True)]
        with suppress(psutil.Error):
            peak = max(peak, sum(member.memory_info().rss for member in family) / 2**20)
    return ends, peak


def _rollouts_by_step(model: str, path: Path) -> list[list[Rollout]]:
    """A run stores up to 64 rollouts of a step, as text. Tokenising that gives the sampled tokens, or a few less."""
    tokenizer: Any = AutoTokenizer.from_pretrained(model)
    by_step: dict[int, list[Rollout]] = {}
    for line in path.read_text().splitlines():
        record = json.loads(line)
        messages = [{"role": "user", "content": record["prompt"]}]
        prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=False)
        completion = tokenizer.encode(record["completion"], add_special_tokens=False)
        if record["stop_reason"] == "stop_token":
            completion.append(tokenizer.eos_token_id)
        by_step.setdefault(record["step"], []).append(Rollout(tuple(prompt), tuple(completion), record["reward"]))
    return list(by_step.values())

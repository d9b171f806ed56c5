"""TRL's side: its own trainers, on one model and one optimizer that stay loaded."""

import os
import tempfile
import time
from functools import cache, partial
from pathlib import Path
from typing import Any

import datasets
import torch
import transformers
from limit import Rollout, flops_of_a_step, square_product_rate
from tie_breaker import tie_breaker
from transformers import (
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    AutoProcessor,
    AutoTokenizer,
    PrinterCallback,
    TrainerCallback,
)
from trl import DPOConfig, DPOTrainer, GRPOConfig, GRPOTrainer, SFTConfig, SFTTrainer
from work import ON_GPU, Pair, Result, Step, WholeStep, peak_mib, read, reset_peak

from nemo_rl.algorithms.grpo import GRPOJob
from nemo_rl.config.compose import compose
from nemo_rl.data.arithmetic import arithmetic
from nemo_rl.envs.math import is_correct

os.environ["TRL_EXPERIMENTAL_SILENCE"] = "1"
transformers.logging.set_verbosity_error()
transformers.logging.disable_progress_bar()
datasets.disable_progress_bars()


class _Clock(TrainerCallback):
    def __init__(self) -> None:
        self.times: list[float] = []  # when the first step began, and when each ended
        self.logs: dict[str, float] = {}

    def on_step_begin(self, *_: Any, **__: Any) -> None:
        if not self.times:
            reset_peak()
            self.times.append(time.perf_counter())

    def on_step_end(self, *_: Any, **__: Any) -> None:
        if ON_GPU:
            torch.cuda.synchronize()
        self.times.append(time.perf_counter())

    def on_log(self, *_: Any, logs: Any = None, **__: Any) -> None:
        self.logs |= logs


def _load(model: str, lr: float) -> dict[str, Any]:
    loaded: Any = AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
    optimizer = torch.optim.AdamW(loaded.to("cuda" if ON_GPU else "cpu").parameters(), lr=lr, fused=True)
    return {"model": loaded, "processing_class": AutoTokenizer.from_pretrained(model), "optimizers": (optimizer, None)}


_loaded = cache(_load)
_loaded_to_recompute = cache(_load)  # a trainer turns that on in the model, for good


def _settings(rows: int, microbatch: int, steps: int = 1) -> dict[str, Any]:
    return {
        "output_dir": tempfile.gettempdir(),  # nothing is written
        "per_device_train_batch_size": microbatch,
        "gradient_accumulation_steps": rows // microbatch,
        "max_steps": steps,
        "lr_scheduler_type": "constant",
        "activation_checkpointing": False,
        "bf16": ON_GPU,
        "use_cpu": not ON_GPU,
        "logging_steps": 1,
        "save_strategy": "no",
        "report_to": "none",
        "disable_tqdm": True,
    }


def _train(trainer: Any) -> _Clock:
    trainer.remove_callback(PrinterCallback)
    trainer.add_callback(clock := _Clock())
    trainer.train()
    return clock


def update(model: str, step: Step, microbatch: int, padding_free: bool = False) -> Result:
    settings = _settings(len(step.prompts), microbatch)
    if step.rewards:
        rollouts = {"prompt_ids": step.prompts, "completion_ids": step.completions, "logprobs": None}
        trainer: Any = GRPOTrainer(
            **_loaded(model, 0.0),
            args=GRPOConfig(**settings, num_generations=step.group_size, shuffle_dataset=False),
            train_dataset=datasets.Dataset.from_dict({"prompt": ["given"] * (len(step.prompts) // step.group_size)}),
            rollout_func=lambda *_: rollouts,
            reward_funcs=lambda **_: list[float | None](step.rewards or ()),
        )
    else:
        pairs = zip(step.prompts, step.completions, strict=True)
        rows = [{"input_ids": prompt + reply, "labels": [-100] * len(prompt) + reply} for prompt, reply in pairs]
        trainer = SFTTrainer(
            **_loaded(model, 0.0),
            args=SFTConfig(**settings, padding_free=padding_free, max_length=None),
            train_dataset=datasets.Dataset.from_list(rows),
        )
    clock = _train(trainer)
    return Result(clock.times[1] - clock.times[0], peak_mib(), clock.logs["loss"], clock.logs["grad_norm"])


def dpo(model: str, pairs: list[Pair], microbatch: int, recompute: bool = False) -> Result:
    """With the reference's forward. At a rate of 0 the two models stay equal."""
    settings = _settings(len(pairs), microbatch)
    settings["activation_checkpointing"] = recompute
    trainer = DPOTrainer(
        **(_loaded_to_recompute if recompute else _loaded)(model, 0.0),
        ref_model=AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32),
        args=DPOConfig(**settings, beta=0.05, max_length=None),
        train_dataset=datasets.Dataset.from_list(pairs),
    )
    clock = _train(trainer)
    return Result(clock.times[1] - clock.times[0], peak_mib(), clock.logs["loss"], clock.logs["grad_norm"])


def whole_steps(model: str, seed: int, job: WholeStep, steps: int, microbatch: int) -> Result:
    """The job with our settings, prompts and grader. The first step is not counted."""
    _loaded.cache_clear()
    config = compose(GRPOJob, list(job.overrides), None)
    samples = config.grpo.num_generations_per_prompt
    settings = _settings(config.grpo.num_prompts_per_step * samples, microbatch, steps + 1)
    if job.has_images:
        return _whole_steps_on_images(model, seed, job, config, settings)
    rows = [
        {"prompt": [{"role": "user", "content": row["question"]}], "answer": row["answer"]}
        for row in (read(job.data) if job.data else arithmetic(validation=False))
    ]
    loaded = _load(model, config.policy.optimizer.kwargs["lr"])
    render = partial(loaded["processing_class"].apply_chat_template, add_generation_prompt=True, return_dict=False)
    rollouts: list[list[Rollout]] = []

    def reward(
        prompts: list[Any], completions: list[Any], completion_ids: list[list[int]], answer: list[str], **_: Any
    ) -> list[float | None]:
        rewards = tie_breaker(completions) if job.data else [0.0] * len(completions)
        rollouts.append([])
        for prompt, completion, ids, right, extra in zip(
            prompts, completions, completion_ids, answer, rewards, strict=True
        ):
            total = is_correct(completion[0]["content"], right) + (extra or 0.0)
            rollouts[-1].append(Rollout(tuple(render(prompt)), tuple(ids), total))
        return [rollout.reward for rollout in rollouts[-1]]

    trainer = GRPOTrainer(
        **loaded,
        args=GRPOConfig(**settings, num_generations=samples, max_completion_length=config.max_new_tokens, seed=seed),
        train_dataset=datasets.Dataset.from_list(rows),
        reward_funcs=reward,
    )
    times = _train(trainer).times
    seconds = times[-1] - times[1]
    flops = flops_of_a_step(model, rollouts[1:])
    return Result(seconds / steps, peak_mib(), flops=flops, square_product_rate=square_product_rate())


def _whole_steps_on_images(model: str, seed: int, job: WholeStep, config: GRPOJob, settings: dict[str, Any]) -> Result:
    """As on our side, the vision tower and its projector are frozen."""
    assert job.data is not None
    loaded: Any = AutoModelForImageTextToText.from_pretrained(model, dtype=torch.float32)
    loaded.to("cuda" if ON_GPU else "cpu").requires_grad_(False)
    trained = [*loaded.get_decoder().parameters(), *loaded.get_output_embeddings().parameters()]
    for parameter in trained:
        parameter.requires_grad_(True)
    rows = [
        {
            "prompt": [{"role": "user", "content": row["prompt"]}],
            "image": str(Path(job.data).parent / row["image"]),
            "answer": str(row["answer"]),
        }
        for row in read(job.data)
    ]

    def reward(completions: list[Any], answer: list[str], **_: Any) -> list[float | None]:
        scored = zip(completions, answer, tie_breaker(completions), strict=True)
        return [is_correct(completion[0]["content"], right) + (extra or 0.0) for completion, right, extra in scored]

    samples = config.grpo.num_generations_per_prompt
    trainer = GRPOTrainer(
        model=loaded,
        processing_class=AutoProcessor.from_pretrained(model, **config.policy.processor_kwargs),
        optimizers=(torch.optim.AdamW(trained, lr=config.policy.optimizer.kwargs["lr"], fused=True), None),
        args=GRPOConfig(**settings, num_generations=samples, max_completion_length=config.max_new_tokens, seed=seed),
        train_dataset=datasets.Dataset.from_list(rows).cast_column("image", datasets.Image()),
        reward_funcs=reward,
    )
    times = _train(trainer).times
    return Result((times[-1] - times[1]) / (len(times) - 2), peak_mib())

"""`Model`, through which a training loop samples, computes gradients, updates weights and saves them.

A model checks each call, makes sure that its workers or its engines hold the GPUs, and then passes the call to the
policy driver (`policy/driver.py`) or the sampler (`generation/sampler.py`).
"""

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
from numpy.typing import NDArray
from torch import Tensor
from transformers import PreTrainedTokenizerBase

from nemo_rl.batch import Batch, Column, Loss, Reduction, with_weights
from nemo_rl.client import checks, coupled_losses, saving
from nemo_rl.client.config import DEFAULT_MAX_NEW_TOKENS, SamplingPolicyConfig
from nemo_rl.client.model_info import ModelInfo
from nemo_rl.client.pool import WorkerPool
from nemo_rl.data.converter import MAX_EPISODE_TOKENS
from nemo_rl.errors import UserError
from nemo_rl.generation.backends import EngineSpec, engine_spec
from nemo_rl.generation.config import GenerationConfig
from nemo_rl.generation.protocol import Request, StopReason, Stops
from nemo_rl.generation.sampler import Sampler
from nemo_rl.nn.sampling import Sampling
from nemo_rl.policy.config import PolicyConfig
from nemo_rl.policy.driver import Policy, TrainingPass
from nemo_rl.policy.worker import StepResult
from nemo_rl.rollouts.runner import group_seeds
from nemo_rl.runtime.protocol import WorkerGroup
from nemo_rl.runtime.user_code import pickled, unpickled

type Folder = str | os.PathLike[str]

_SAMPLE_STREAM = 2**32  # keeps the seeds of `sample` apart from those that a job's rollouts draw


@dataclass(frozen=True)
class Completion:
    """One sample.

    Attributes:
        tokens: The sampled ids, including any stop token, without the prompt.
        logprobs: One for each token, under the distribution that was sampled.
        stop_reason: "stop_token", "stop_string" or "length".
        text: The tokens as text, without a token that ends the turn.
        experts: With router replay, the experts that the engine chose. `Batch.from_completions` passes them on.
    """

    tokens: list[int]
    logprobs: list[float]
    stop_reason: StopReason
    text: str
    experts: NDArray[np.int16] | None = field(default=None, repr=False, compare=False)


class Model:
    """One model of a `Session`. Every pass packs its batch, and computes shared prefixes once.

    A wrong call raises `UserError`, and leaves the model usable.

    Attributes:
        name: Its name in the session, which is also that of its config section.
        config: Its config section.
    """

    def __init__(self, config: PolicyConfig, info: ModelInfo, workers: WorkerGroup, pool: WorkerPool, seed: int):
        self.name = config.section
        self.config = config
        # The rest is not public. A `Run` uses it to log, checkpoint and restore the model.
        self.info = info
        self.driver = Policy(workers, config, report=pool.report)
        self.on_result: Callable[[TrainingPass | StepResult], None] = lambda result: None
        self.weights_version: Callable[[], int] = lambda: self.driver.steps
        self.unseeded_samples = 0  # how often `sample` has been called without a seed
        self._pool = pool
        self._seed = seed
        for fallback in filter(None, (self.driver.capabilities.fallback, self.driver.capabilities.kernel_fallback)):
            pool.report(fallback if self.name == "policy" else f"The {self.name}: {fallback}")

    def __repr__(self) -> str:
        return f"Model({self.name!r}, {self.config.model_name!r})"

    @property
    def tokenizer(self) -> PreTrainedTokenizerBase:
        """The model's transformers tokenizer, with the config's chat template."""
        return self.info.tokenizer

    @property
    def vocab_size(self) -> int:
        """Token ids go from 0 to one less than this."""
        return self.info.vocab_size

    def sample(
        self,
        prompts: Sequence[Sequence[int]],
        n: int = 1,
        max_new_tokens: int | None = None,
        temperature: float | None = None,
        seed: int | None = None,
        *,
        top_k: int | None = None,
        top_p: float | None = None,
        stop: Sequence[str] = (),
    ) -> list[list[Completion]]:
        """Sample from the current weights. The first call starts the model's engines.

        Args:
            prompts: Lists of token ids.
            n: How many completions to sample for each prompt.
            max_new_tokens: The most tokens of a completion. It also ends where its sequence reaches the length limit.
            temperature: 0 is greedy. This, `max_new_tokens`, `top_k` and `top_p` default to the model's `generation`
                section.
            seed: With the same seed, weights and prompts, the samples are the same. Without one, each call draws anew.
            stop: Texts that end a completion, besides the config's `stop_strings` and the end of a turn.

        Returns:
            For each prompt, a list of `n` completions.
        """
        self._pool.check_is_open()
        settings = self._generation_config()
        sampling = Sampling(
            temperature=settings.temperature if temperature is None else temperature,
            top_k=settings.top_k if top_k is None else top_k,
            top_p=settings.top_p if top_p is None else top_p,
        )
        if max_new_tokens is None:
            max_new_tokens = settings.max_new_tokens or DEFAULT_MAX_NEW_TOKENS
        checks.check_sample_arguments(n=n, max_new_tokens=max_new_tokens, seed=seed, stop=stop)
        generator = self._pool.generators.get(self.name)
        engine = generator.spec if generator else self._engine_spec()
        engine.check_sampling(sampling)
        prompt_ids = checks.checked_prompts(prompts, self.info, engine.max_length)
        if not prompt_ids:
            return []
        if not generator:
            self._pool.start({}, {self.name: engine})

        if seed is None:
            self.unseeded_samples += 1
            key = (_SAMPLE_STREAM, self._seed, self.unseeded_samples, *self.name.encode())
        else:
            key = (_SAMPLE_STREAM + 1, seed)
        requests = []
        for prompt, group_seed in zip(prompt_ids, group_seeds(key, len(prompt_ids)), strict=True):
            limit = min(max_new_tokens, engine.max_length - len(prompt))
            requests += [Request(prompt, sampling, limit, group_seed, index, tuple(stop)) for index in range(n)]
        sampler = self.sampler()
        with self._pool.timer("generation"):
            sampled = sampler.sample_all(requests)

        end_ids = self.info.end_ids
        completions = []
        for sample in sampled:
            tokens = sample.tokens.tolist()
            text = str(self.tokenizer.decode(tokens[:-1] if tokens[-1] in end_ids else tokens))
            completions.append(Completion(tokens, sample.logprobs.tolist(), sample.stop_reason, text, sample.experts))
        return [completions[start : start + n] for start in range(0, len(completions), n)]

    def forward(
        self,
        batch: Batch,
        outputs: Sequence[str] = ("logprobs",),
        *,
        sampling: Sampling | None = None,
        reference: bool = False,
        top: int = 0,
    ) -> dict[str, Tensor]:
        """Compute outputs for each target, without a gradient.

        Args:
            outputs: Any of `logprobs`, `entropy`, `top_ids` and `top_logprobs`, and `given_logprobs`: the logprobs
                of the ids in the batch's per-target column `given_ids`. A reward model has only `score`.
            sampling: The distribution that the outputs are of. The default is the model's own, at temperature 1.
            reference: Whether to use the weights that the model started with. Without LoRA, the first such call loads
                a second copy of the model.
            top: How many of the likeliest tokens `top_ids` and `top_logprobs` hold.

        Returns:
            A CPU tensor for each output, with one row for each target, in the batch's order.
        """
        batch = checks.checked_batch(batch, self.config, self.info)
        spec = checks.output_spec(batch, self.config, self.info, outputs, sampling, top)
        self._pool.give_gpus_to_models()
        phase = "policy_and_reference_logprobs" if self.name == "policy" else f"{self.name}_logprobs"
        with self._pool.timer(phase):
            return self.driver.forward(batch, spec.sampling, spec.names, reference, spec.top)

    def forward_backward(
        self,
        batch: Batch,
        loss: Loss,
        reduction: Reduction | Column = "token_mean",
        *,
        outputs: Sequence[str] = (),
        sampling: Sampling | None = None,
        whole_episodes: bool = False,
    ) -> TrainingPass:
        """Add the gradient of a per-target loss to the model's gradient.

        Args:
            loss: `loss(logprobs, batch)` returns one value for each target. It runs in the workers, each time on some
                whole sequences of the batch, so it must not average over the batch or compare sequences.
            reduction: How the values add up over this call's batch: "token_mean", "sequence_mean", "sequence_sum" or
                "sum", which `Batch.loss_weights` defines; or a weight for each target.
            outputs: Further outputs, as for `forward`. The loss finds them in `batch.per_target`, with gradients.
            sampling: As for `forward`.
            whole_episodes: Whether the loss always gets all sequences of an episode together, and so may compare
                them. An episode that does not end up in one microbatch costs one more forward.

        Returns:
            A result with `loss`, a float, and `outputs`, which is what `forward` would have returned.
        """
        batch = checks.checked_batch(batch, self.config, self.info)
        spec = checks.training_spec(batch, self.config, self.info, loss, outputs, sampling)
        batch = checks.with_checked_weights(batch, reduction)
        workers_loss = loss if self._pool.cluster.runtime == "local" else _PickledLoss(loss)
        self._pool.give_gpus_to_models()
        with self._pool.timer(f"{self.name}_training"):
            if whole_episodes:
                result = coupled_losses.train_on_whole_episodes(self.driver, batch, spec, loss, workers_loss)
            else:
                result = self.driver.forward_backward(batch, spec.sampling, workers_loss, spec.names)
        self.on_result(result)
        return result

    def forward_backward_custom(
        self, batch: Batch, loss: Loss, *, outputs: Sequence[str] = (), sampling: Sampling | None = None
    ) -> TrainingPass:
        """Add the gradient of any function of the batch's logprobs. It costs one more forward than `forward_backward`.

        Args:
            loss: `loss(logprobs, batch)` returns one scalar. It runs once, in this process and on the CPU, on the
                whole batch. So it may compare sequences, and use any of the caller's objects.
            outputs: As for `forward_backward`.
            sampling: As for `forward`.

        Returns:
            As `forward_backward`.
        """
        batch = checks.checked_batch(batch, self.config, self.info)
        spec = checks.training_spec(batch, self.config, self.info, loss, outputs, sampling)
        self._pool.give_gpus_to_models()
        with self._pool.timer(f"{self.name}_training"):
            result = coupled_losses.train_on_whole_batch(self.driver, with_weights(batch, "token_mean"), spec, loss)
        self.on_result(result)
        return result

    def optim_step(self, lr: float | None = None) -> StepResult:
        """Clip the accumulated gradient, update the weights with it, and clear it. With no gradient, do nothing.

        Args:
            lr: The learning rate of this step. The default is the config's, times its scheduler's factor.

        Returns:
            A result with `grad_norm`, from before clipping, and `lr`. If the norm is not finite, the weights are left
            as they were. The third such step in a row raises a `UserError`.
        """
        checks.check_is_trained(self.config)
        checks.check_learning_rate(lr)
        self._pool.check_is_open()
        if not self.driver.has_gradient():  # momentum and weight decay would move the weights all the same
            return StepResult(grad_norm=0.0, lr=0.0)
        self._pool.give_gpus_to_models()
        with self._pool.timer(f"{self.name}_training"):
            result = self.driver.step(None if lr is None else float(lr))
        self.on_result(result)
        return result

    def save(self, folder: Folder) -> None:
        """Write the weights and the optimizer's state as a checkpoint, for `load` or for `nemo-rl export`.

        `folder` must be new or empty, or hold an earlier `save`, which is replaced once the new one is whole. On a
        cluster, all nodes must share it. An accumulated gradient is not saved.
        """
        checks.check_is_trained(self.config)
        self._pool.give_gpus_to_models()
        saving.save(self.driver, self.info, checks.as_path(folder), self.unseeded_samples)

    def load(self, folder: Folder) -> None:
        """Replace the weights and the optimizer's state by those of a checkpoint, and drop any accumulated gradient.

        `folder` is one that `save` wrote, a job's checkpoint, or a run's folder (for its latest checkpoint). It may
        come from any layout and from either worker. It must have this model's starting weights, LoRA settings and
        optimizer.
        """
        checks.check_is_trained(self.config)
        self._pool.give_gpus_to_models()
        self.unseeded_samples = saving.load(self.driver, checks.as_path(folder)).unseeded_samples

    def export(self, folder: Folder, *, adapter: bool = False, dtype: str = "float32") -> None:
        """Write the current weights as a Hugging Face folder, which must be new or empty.

        Args:
            adapter: Whether to write the LoRA adapter alone, and not merged weights.
            dtype: "float32" or "bfloat16".
        """
        checks.check_is_trained(self.config)
        self._pool.give_gpus_to_models()
        saving.export(
            self.driver, self.info, checks.as_path(folder), adapter=adapter, dtype=str(dtype).removeprefix("torch.")
        )

    def sampler(self) -> Sampler:
        """Not public. The sampler behind `sample`, with the newest weights, for a job's rollouts."""
        return self._pool.sampler(self.name, self.driver.revision, self.weights_version())

    def _generation_config(self) -> GenerationConfig:
        if not isinstance(self.config, SamplingPolicyConfig):
            raise UserError(
                f"The {self.name} cannot sample, as its config has no generation section. In an algorithm, derive the "
                "job from nemo_rl.RolloutJob, in which the policy and the models of session.add_model can sample."
            )
        return self.config.generation

    def _engine_spec(self) -> EngineSpec:
        """Describe the engines that `sample` starts. They reserve memory by length, so length has a default limit."""
        settings, layout = self._generation_config(), self._pool.layout
        checks.check_engines_fit_layout(settings, layout, self.name)
        limits = [self.info.max_positions, self.config.max_total_sequence_length or MAX_EPISODE_TOKENS]
        return engine_spec(
            settings,
            layout.on_gpus,
            self.info.name,
            self.info.config,
            self.config.precision,
            stops=Stops(self.info.stop_ids(settings), settings.stop_strings or [], self.tokenizer),
            max_length=min(filter(None, limits)),
            with_experts=self.config.router_replay.enabled,
            has_policy=True,
            adapter=self.config.lora,
            section=self.name,
        )


class _PickledLoss:
    """A loss for workers in other processes, which may be unable to import the user's modules.

    It is unpickled at its first call, where a failure counts as an error of the loss and so harms no rank.
    """

    def __init__(self, loss: Loss) -> None:
        self._payload = pickled("The loss", [loss])

    def __call__(self, first_output: Tensor, batch: Batch) -> Tensor:
        return self._loss(first_output, batch)

    @cached_property
    def _loss(self) -> Loss:
        return unpickled("the loss", self._payload)[0]

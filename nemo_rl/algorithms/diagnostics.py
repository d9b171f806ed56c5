"""Warnings about a GRPO run that goes on but is unlikely to learn."""

from collections.abc import Callable, Mapping, Sequence

from nemo_rl.algorithms.config import GRPOConfig
from nemo_rl.rollouts.episode import Group

MAX_HEALTHY_PROB_ERROR = 1.05
FLAT_STEPS = 3
PROB_ERROR = "train/token_mult_prob_error"


class Diagnostics:
    def __init__(self, config: GRPOConfig, warn: Callable[[str, str], None]) -> None:
        """`warn` takes a message and its topic."""
        self._config, self._warn = config, warn
        self._flat: dict[str, list[set[float]]] = {}  # by reward function: its values in each step since it last varied
        self._explained = MAX_HEALTHY_PROB_ERROR  # an error up to this has been looked into

    def check(self, groups: Sequence[Group], metrics: Mapping[str, float]) -> None:
        warn, config = self._warn, self._config
        if not metrics.get("train/trajectory_age_max"):
            self._check_agree(metrics.get(PROB_ERROR, 1))
        if not metrics["packing/computed_tokens"] and metrics["train/truncation_rate"] > 0.5:
            warn("The step had nothing to learn from, and most completions were cut off. Consider raising "
                 "policy.generation.max_new_tokens and policy.max_total_sequence_length.", "truncation")  # fmt: skip
        limit = config.dynamic_sampling_max_gen_batches * config.num_prompts_per_step
        useful = sum(group.has_signal for group in groups)
        if config.use_dynamic_sampling and len(groups) == limit and useful < config.num_prompts_per_step:
            warn(f"Only {useful} of {limit} groups had rewards that differ, so others filled the step. The problems "
                 "are too easy or too hard; or raise grpo.dynamic_sampling_max_gen_batches.", "sampling")  # fmt: skip
        for name in dict.fromkeys(name for group in groups for own in group.episodes for name in own.score.parts):
            self._check_varies(name, groups)

    def check_stale(self, metrics: Mapping[str, float], fresh_error: Callable[[], float]) -> None:
        """Old rollouts differ from the trainer anyway, so a large error is measured again on new ones."""
        if metrics.get("train/trajectory_age_max") and (error := metrics.get(PROB_ERROR, 1)) > self._explained:
            self._explained, fresh = 2 * error - 1, fresh_error()
            if self._check_agree(fresh):
                self._warn(f"The rollouts are stale: token_mult_prob_error is {error:.3f} on them, and {fresh:.3f} on "
                           "samples from the current weights. The importance weights make up for that. If the reward "
                           "suffers, lower grpo.async_grpo.max_trajectory_age_steps or the learning rate.",
                           "stale")  # fmt: skip

    def _check_agree(self, error: float) -> bool:
        """`error` is that of tokens which the trainer's own weights have sampled."""
        if error > MAX_HEALTHY_PROB_ERROR:
            self._warn(f"Generator and trainer disagree: token_mult_prob_error is {error:.3f}. Likely causes: rounding "
                       "(bfloat16, FP8, quantisation in vllm_kwargs), experts or a top-k or top-p cut that the two "
                       "choose differently, or a model that the engine computes differently. policy.precision=float32 "
                       "tells them apart, and importance weights make up for a small gap.",
                       "drift")  # fmt: skip
        return error <= MAX_HEALTHY_PROB_ERROR

    def _check_varies(self, name: str, groups: Sequence[Group]) -> None:
        scores = [[own.score.parts.get(name) for own in group.episodes] for group in groups]
        given = [{value for value in own if value is not None} for own in scores]
        flat = [*self._flat.get(name, []), set[float]().union(*given)] if max(map(len, given)) < 2 else []
        self._flat[name] = flat[-FLAT_STEPS:]
        if len(flat) == FLAT_STEPS:
            values = set[float]().union(*flat)
            same = "of a prompt the same" if len(values) > 1 else next(iter(values), None)
            self._warn(f"The reward {name} has given every completion {same} for {FLAT_STEPS} steps in a row, so it "
                       "teaches nothing. rollouts.jsonl shows what it was given.", f"flat {name}")  # fmt: skip

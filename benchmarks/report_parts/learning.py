"""The part that trains a small model from scratch, first with SFT and then with GRPO, and judges whether it learns.

A prompt is a few digits and "=". The right answer is the smallest digit and then the largest, as in "3815=18". Only one
in three of SFT's examples has that answer, and the others have the largest digit first. So SFT teaches the model to
find both digits, but can bring the reward only to about a third. GRPO rewards the right answer alone, and has to bring
the rest.
"""

import random
from dataclasses import dataclass
from statistics import fmean

import torch
from transformers import AutoModelForCausalLM
from transformers.utils.logging import disable_progress_bar
from worker import model_config

import nemo_rl
from nemo_rl.algorithms.loss_config import LossConfig
from nemo_rl.run.diagnostics import MAX_HEALTHY_PROB_ERROR
from report_parts.hardware import required_device
from report_parts.models import describe_kernels, save_tokenizer, start_policy
from report_parts.section import Context, Section

DIGITS = (3, 4)  # the lengths of a prompt's number. They differ, so that packing and padding have work to do
ANSWER_TOKENS = 3  # two digits and the end
TEST_PROMPTS = 256
SFT_STEPS = 200
SFT_EXAMPLES = 48  # in a step
SFT_WARMUP_STEPS = 10
SFT_LEARNING_RATE = 1.5e-3
GRPO_STEPS = 30
GRPO_PROMPTS = 8  # in a step
GROUP_SIZE = 8
GRPO_LEARNING_RATE = 2e-4
WEIGHT_DEVIATION = 0.06  # at the start. The usual 0.02 suits wider models, and this one would learn slowly from it
ADAM_BETAS = [0.9, 0.95]  # with 0.999, the large gradients of the first steps would slow all the others
TABLE_ROWS = 5  # for each algorithm

# What counts as learning. A model that knows only the form of an answer has a loss of about 1, and the best is 0.21.
# Another device rounds differently and so takes another course, as another seed would. The limits leave room for that.
HIGHEST_FINAL_LOSS = 0.4
LOWEST_FINAL_REWARD = 0.55
LEAST_GAIN_IN_REWARD = 0.2


@dataclass(frozen=True)
class Learning:
    """The losses and rewards are those of the test prompts, which the model never trains on."""

    loss_before: float  # SFT
    loss_after: float
    reward_before: float  # GRPO
    reward_after: float
    prob_error: float  # token_mult_prob_error, as the mean over GRPO's steps

    def faults(self) -> list[str]:
        """What shows that training does not work. Each comparison is written so that NaN fails it."""
        faults = []
        if not self.loss_after <= HIGHEST_FINAL_LOSS:
            faults.append(f"SFT left the loss at {self.loss_after:.2f}, which is above {HIGHEST_FINAL_LOSS}.")
        if not self.reward_after >= max(LOWEST_FINAL_REWARD, self.reward_before + LEAST_GAIN_IN_REWARD):
            faults.append(
                f"GRPO took the reward from {self.reward_before:.2f} to {self.reward_after:.2f}. It should rise by "
                f"{LEAST_GAIN_IN_REWARD}, and to {LOWEST_FINAL_REWARD} or more."
            )
        if not self.prob_error <= MAX_HEALTHY_PROB_ERROR:
            faults.append(
                f"The engine and the trainer disagree: token_mult_prob_error is {self.prob_error:.3f}, which is above "
                f"{MAX_HEALTHY_PROB_ERROR}."
            )
        return faults


def learn(section: Section, context: Context, seed: int = 0) -> None:
    required_device(context)
    folder = context.folder / "learner"
    disable_progress_bar()
    torch.manual_seed(seed)  # the weights are drawn on the CPU, so that every machine starts from the same ones
    config = model_config("tiny")
    config.initializer_range = WEIGHT_DEVIATION
    AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    save_tokenizer(folder, with_end=True)
    settings = {"max_total_sequence_length": max(DIGITS) + 1 + ANSWER_TOKENS, "optimizer.kwargs.betas": ADAM_BETAS}
    policy = start_policy(str(folder), settings)
    section.paragraph(
        "A Qwen3 with two layers and random weights learns to name the smallest and the largest digit, as in "
        '"3815=18". Only a third of the SFT examples have them in this order, and GRPO rewards no other. '
        f"The worker runs {describe_kernels(policy)}."
    )

    task = _Task(policy, seed)
    test_examples = task.examples(task.test_numbers)
    loss_before = -policy.forward(test_examples)["logprobs"].mean().item()
    _train_with_sft(section, policy, task)
    loss_after = -policy.forward(test_examples)["logprobs"].mean().item()
    reward_before = _test_reward(policy, task)
    prob_error = _train_with_grpo(section, policy, task)
    learning = Learning(loss_before, loss_after, reward_before, _test_reward(policy, task), prob_error)

    summary = (
        f"SFT takes the loss from {learning.loss_before:.2f} to {learning.loss_after:.2f}, and GRPO the reward from "
        f"{learning.reward_before:.2f} to {learning.reward_after:.2f}. token_mult_prob_error is {prob_error:.4f}"
    )
    section.summarise(f"On held-out prompts, {summary}")
    section.paragraph(
        "The tables have means over several training steps, so their first rows already include some learning. "
        "The held-out prompts are measured before the first step and after the last."
    )
    section.paragraph(
        f"On {TEST_PROMPTS} held-out prompts, {summary} over GRPO's steps. To pass, the loss "
        f"must end at {HIGHEST_FINAL_LOSS} or less, the reward must rise by {LEAST_GAIN_IN_REWARD} and reach "
        f"{LOWEST_FINAL_REWARD}, and the error must be {MAX_HEALTHY_PROB_ERROR} or less."
    )
    for fault in learning.faults():
        section.fail(fault)


class _Task:
    """Draws numbers, which are strings of digits, and turns them into prompts and SFT examples."""

    def __init__(self, policy: nemo_rl.Model, seed: int) -> None:
        self._tokenizer = policy.tokenizer
        self._random = random.Random(seed)
        self.test_numbers = [self._number() for _ in range(TEST_PROMPTS)]

    def training_numbers(self, count: int) -> list[str]:
        numbers: list[str] = []
        while len(numbers) < count:
            if (number := self._number()) not in self.test_numbers:
                numbers.append(number)
        return numbers

    def prompts(self, numbers: list[str]) -> list[list[int]]:
        return [self._tokenizer.encode(f"{number}=") for number in numbers]

    def examples(self, numbers: list[str]) -> nemo_rl.Batch:
        """Each number with an answer. The first of every three is right, and the others are reversed."""
        sequences = []
        masks = []
        for index, (number, prompt) in enumerate(zip(numbers, self.prompts(numbers), strict=True)):
            digits = _right_answer(number) if index % 3 == 0 else _right_answer(number)[::-1]
            answer = self._tokenizer.encode(f"{digits}{self._tokenizer.eos_token}")
            sequences.append(prompt + answer)
            masks.append([False] * len(prompt) + [True] * len(answer))
        return nemo_rl.Batch.from_sequences(sequences, masks)

    def _number(self) -> str:
        return "".join(self._random.sample("0123456789", self._random.choice(DIGITS)))


def _right_answer(number: str) -> str:
    return min(number) + max(number)


def _reward(number: str, completion: nemo_rl.Completion) -> float:
    return float(completion.stop_reason == "stop_token" and completion.text == _right_answer(number))


def _test_reward(policy: nemo_rl.Model, task: _Task) -> float:
    """The mean reward of one sample for each test prompt."""
    groups = policy.sample(task.prompts(task.test_numbers), max_new_tokens=ANSWER_TOKENS)
    return fmean(_reward(number, completion) for number, (completion,) in zip(task.test_numbers, groups, strict=True))


def _train_with_sft(section: Section, policy: nemo_rl.Model, task: _Task) -> None:
    section.table("SFT steps", "Mean training loss over these steps")
    steps_per_row = SFT_STEPS // TABLE_ROWS
    losses = []
    for step in range(1, SFT_STEPS + 1):
        batch = task.examples(task.training_numbers(SFT_EXAMPLES))
        losses.append(policy.forward_backward(batch, nemo_rl.losses.negative_log_likelihood).loss)
        warm_up = step / SFT_WARMUP_STEPS
        decay = 1 - (step - 1) / SFT_STEPS
        policy.optim_step(lr=SFT_LEARNING_RATE * min(warm_up, decay))
        if step % steps_per_row == 0:
            section.row(f"{step - steps_per_row + 1} to {step}", f"{fmean(losses[-steps_per_row:]):.3f}")


def _train_with_grpo(section: Section, policy: nemo_rl.Model, task: _Task) -> float:
    """Returns the mean of token_mult_prob_error over the steps."""
    section.table("GRPO steps", "Mean training reward over these steps", "token_mult_prob_error")
    steps_per_row = GRPO_STEPS // TABLE_ROWS
    rewards = []
    errors = []
    for step in range(1, GRPO_STEPS + 1):
        reward, error = _grpo_step(policy, task, lr=GRPO_LEARNING_RATE * (1 - (step - 1) / GRPO_STEPS))
        rewards.append(reward)
        errors.append(error)
        if step % steps_per_row == 0:
            steps = f"{step - steps_per_row + 1} to {step}"
            section.row(steps, f"{fmean(rewards[-steps_per_row:]):.2f}", f"{fmean(errors[-steps_per_row:]):.4f}")
    return fmean(errors)


def _grpo_step(policy: nemo_rl.Model, task: _Task, lr: float) -> tuple[float, float]:
    """Sample, and take a step with a GRPO job's loss. Returns the mean reward and token_mult_prob_error."""
    numbers = task.training_numbers(GRPO_PROMPTS)
    prompts = task.prompts(numbers)
    groups = policy.sample(prompts, n=GROUP_SIZE, max_new_tokens=ANSWER_TOKENS)
    rewards = torch.tensor(  # [prompts, GROUP_SIZE]
        [[_reward(number, completion) for completion in group] for number, group in zip(numbers, groups, strict=True)]
    )
    advantages = torch.cat([nemo_rl.advantages.GroupRelative()(group_rewards) for group_rewards in rewards])

    batch = nemo_rl.Batch.from_completions(prompts, groups)
    batch = batch.with_targets(advantage=batch.spread(advantages))
    loss = nemo_rl.losses.ClippedLoss(LossConfig().with_default_correction())  # as a job in bfloat16 has it
    logprobs = policy.forward_backward(batch, loss).outputs["logprobs"]
    policy.optim_step(lr=lr)
    errors = nemo_rl.losses.multiplicative_error(logprobs, batch.per_target["generation_logprobs"])
    return rewards.mean().item(), errors.mean().item()

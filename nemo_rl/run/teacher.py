"""Distillation's teacher: its checks, and its likeliest tokens for a batch."""

from dataclasses import dataclass, replace
from typing import Self

import torch

from nemo_rl.batch import Batch
from nemo_rl.chat.tokenizer import load_tokenizer
from nemo_rl.client.model_info import ModelInfo
from nemo_rl.data.config import TokenizerConfig
from nemo_rl.errors import UserError
from nemo_rl.nn import pretrained
from nemo_rl.nn.sampling import Sampling
from nemo_rl.policy.backends import WorkerSpec, check_backend
from nemo_rl.policy.config import PolicyConfig
from nemo_rl.policy.driver import Policy
from nemo_rl.policy.roles import naming_the_teacher


@dataclass(frozen=True)
class Teacher:
    """Two models of one tokenizer may have embeddings of different sizes. The rows that only one has are no tokens."""

    worker: WorkerSpec
    vocabulary: int
    student_vocabulary: int

    @classmethod
    def open(cls, config: PolicyConfig, student: ModelInfo, longest: int) -> Self:
        name = pretrained.located(config.model_name)
        with naming_the_teacher():
            model = pretrained.load_config(name)
            pretrained.check_generates(name, model)
            check_backend(config := config.model_copy(update={"model_name": name}), model)
        try:
            theirs, ours = load_tokenizer(TokenizerConfig(), name).get_vocab(), student.tokenizer.get_vocab()
        except UserError as error:
            raise UserError(f"teacher.model_name={name} has no tokenizer to compare with the student's.") from error
        size = model.get_text_config().vocab_size
        if theirs != ours or size < min(len(ours), student.vocabulary):
            odd = min((own for own in ours.keys() | theirs if ours.get(own) != theirs.get(own)), default=None)
            why = f"the token {odd!r} differs" if odd else f"it has {size:,} tokens, and the student {len(ours):,}"
            raise UserError(
                f"teacher.model_name={name} has another vocabulary than the student: {why}. Their distributions are "
                "compared token by token, so choose two models of one family."
            )
        if longest > (pretrained.max_positions(model) or longest):
            raise UserError(
                f"A sequence may reach {longest} tokens, which is more than the teacher has positions. Set "
                f"policy.max_total_sequence_length={pretrained.max_positions(model)}."
            )
        return cls(WorkerSpec(config), size, student.vocabulary)

    def annotate(self, model: Policy, batch: Batch, sampling: Sampling, count: int) -> Batch:
        """Add the columns `given_ids` and `teacher_logprobs`, with `count` tokens for each target."""
        # It has not sampled these tokens, so it routes them in its own way.
        seen = replace(batch, tokens=batch.tokens.clamp(max=self.vocabulary - 1), per_target={}, per_token={})
        top = model.forward(seen, sampling, ("top_ids", "top_logprobs"), top=min(count, self.vocabulary))
        shared = top["top_ids"] < self.student_vocabulary
        logprobs = top["top_logprobs"].masked_fill(~shared, -torch.inf)
        return batch.with_targets(given_ids=top["top_ids"] * shared, teacher_logprobs=logprobs)

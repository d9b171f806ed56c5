"""One training problem with images, posed to the product and to the oracle."""

from dataclasses import dataclass

import torch

from nemo_rl.batch import Batch, with_weights
from nemo_rl.client.model_info import ModelInfo
from nemo_rl.client.prompts import make_prompt
from nemo_rl.nn.sampling import Sampling
from nemo_rl.policy.driver import Policy
from tests.support import oracle, tiny, training
from tests.support.ranks import take_gradients
from tests.support.vision import Oracle, picture, user


def conversations():
    """Messages and completions: groups, equal token ids with different images, several images in a row, one image
    in several prompts and twice in one, an image in a second turn, and text alone."""
    square, other_square, wide = picture(0), picture(1), picture(2, width=32)
    first_turn = [user(square, "what"), {"role": "assistant", "content": "so"}]
    prompts = [
        *3 * [[user("look at ", square, "what")]],
        *2 * [[user("look at ", other_square, "what")]],
        *2 * [[user(wide, square, "and", wide)]],
        [user(wide, other_square, "and", wide)],
        [*first_turn, user(wide, "now")],
        *2 * [[user("look at nothing")]],
    ]
    return [(messages, tiny.tokens(2 + index % 4, index % 3)) for index, messages in enumerate(prompts)]


def negative_logprobs(logprobs, batch):
    return -logprobs


def batch_of(settings, pairs):
    encoder = ModelInfo.open(settings).encoder
    prompts = [make_prompt(encoder, messages, None) for messages, _ in pairs]
    sequences = [prompt + completion for prompt, (_, completion) in zip(prompts, pairs, strict=True)]
    masks = [[0] * len(prompt) + [1] * len(completion) for prompt, (_, completion) in zip(prompts, pairs, strict=True)]
    return with_weights(Batch.from_sequences(sequences, masks), "token_mean")


@dataclass
class ImageCase:
    pairs: list
    logprobs: torch.Tensor
    gradients: dict  # of the whole model, by its names
    text_names: dict  # for each weight of the language model, its name in a class without towers

    @classmethod
    def of(cls, folder, pairs=None):
        pairs = pairs or conversations()
        plain = Oracle(folder)
        logprobs = torch.cat([plain.logprobs(messages, completion) for messages, completion in pairs])
        gradients = oracle.gradients(plain.model, -logprobs.mean())
        text = {*plain.model.get_decoder().parameters(), *plain.model.get_output_embeddings().parameters()}
        text_names = {
            name: name.replace("language_model.", "") for name, p in plain.model.named_parameters() if p in text
        }
        return cls(pairs, logprobs.detach(), gradients, text_names)

    def check(self, workers, settings):
        """Compare logprobs, loss and gradients. Returns the policy and its plan."""
        policy = Policy(workers, settings)
        batch = batch_of(settings, self.pairs)
        assert oracle.error(policy.logprobs(batch, Sampling()), self.logprobs) < training.TOLERANCE
        done = policy.forward_backward(batch, Sampling(), negative_logprobs)
        assert oracle.error(done.loss, -self.logprobs.mean()) < training.TOLERANCE
        gradients = workers.apply(take_gradients)[0]
        assert oracle.gradient_error(gradients, self.expected(gradients, settings)) < training.TOLERANCE
        return policy, done.plan

    def expected(self, names, settings):
        if settings.train_vision_tower:
            return self.gradients
        if self.text_names.keys() <= names.keys():
            return {name: self.gradients[name] * (name in self.text_names) for name in names}
        return {short_name: self.gradients[name] for name, short_name in self.text_names.items()}

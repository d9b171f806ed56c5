"""Images on a real GPU, with the local runtime."""

import pytest
import torch

import nemo_rl
from tests.support import vision
from tests.support.image_training import ImageCase, conversations, negative_logprobs
from tests.support.training import config

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")


@pytest.mark.parametrize("family", vision.FAMILIES)
def test_packed_images_give_the_plain_gradient(vision_folder, one_rank, family):
    settings = config(vision_folder(family), train_vision_tower=True)
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):  # a tower begins with a convolution
        ImageCase.of(settings.model_name).check(one_rank.build(settings), settings)


@pytest.mark.parametrize("family", vision.FAMILIES)
def test_the_engine_and_the_trainer_agree_in_bfloat16(vision_folder, family):
    settings = {"model_name": vision_folder(family), "generation": {"backend": "transformers"}}
    with nemo_rl.connect({"policy": settings, "cluster.runtime": "local"}) as session:
        policy = session.policy
        prompts = [policy.prompt(messages) for messages, _ in conversations()]
        batch = nemo_rl.Batch.from_completions(prompts, policy.sample(prompts, n=2, max_new_tokens=8))
        logprobs = policy.forward_backward(batch, negative_logprobs).outputs["logprobs"]
    assert nemo_rl.losses.multiplicative_error(logprobs, batch.per_target["generation_logprobs"]).mean() < 1.05

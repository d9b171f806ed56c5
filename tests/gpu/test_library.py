"""The public API and whole jobs on a real GPU, with the local runtime. They need no Ray and no download."""

from dataclasses import replace

import pytest
import torch

import nemo_rl
from tests.client.test_losses import MASKS, SCALES, SEQUENCES, check, focal, focal_by_sequence
from tests.support import jobs

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")


@pytest.mark.parametrize("is_megatron", [False, True])
def test_losses_that_read_per_sequence_columns_match_the_oracle(model_folder, is_megatron):
    def by_episode(logprobs, batch):
        return batch.spread(batch.per_sequence["scale"]) * batch.episode_means(logprobs)

    def expected(logprobs):
        means = [torch.cat(logprobs[index // 2 * 2 :][:2]).mean() for index in range(6)]
        coupled = sum(scale * len(row) * mean for scale, row, mean in zip(SCALES, logprobs, means, strict=True))
        return torch.cat(focal_by_sequence(logprobs)).sum() + coupled

    config = {"model_name": model_folder(), "precision": "float32", "megatron_cfg": {"enabled": is_megatron}}
    config["sequence_packing"] = {"train_mb_tokens": 24}
    batch = nemo_rl.Batch.from_sequences(SEQUENCES, MASKS).with_sequences(scale=SCALES, episode=[0, 0, 1, 1, 2, 2])
    batch = batch.with_targets(scale=batch.spread(SCALES))
    with nemo_rl.connect({"policy": config, "cluster.runtime": "local"}) as session:
        policy = session.policy
        first = policy.forward_backward(batch, focal, "sum")
        second = policy.forward_backward(batch, by_episode, "sum", whole_episodes=True)
        check(policy, [replace(first, loss=first.loss + second.loss)], expected)


def test_a_grpo_job_learns_in_bfloat16(model_folder, tmp_path):
    settings = [*jobs.tiny_job(model_folder(), tmp_path, 10), "cluster={runtime:local,gpus_per_node:1}"]
    start, *steps = nemo_rl.train("grpo", [*settings, "policy.generation.backend=transformers"]).metrics
    assert steps[-1]["validation/accuracy"] > start["validation/accuracy"]
    assert all(line.get("train/token_mult_prob_error", 1) < 1.05 for line in steps)


@pytest.mark.parametrize("algorithm", ["sft", "dpo", "rm", "distillation"])
def test_each_other_job_takes_steps(model_folder, tmp_path, algorithm):
    config = {"policy.model_name": model_folder(), algorithm: {"max_num_steps": 2, "max_val_samples": 4}}
    if algorithm == "distillation":
        config |= {"teacher.model_name": model_folder(seed=1), "policy.generation.backend": "transformers"}
    _, *steps = nemo_rl.train(algorithm, config | {"cluster.runtime": "local", "logger.log_dir": tmp_path}).metrics
    assert [line["train/grad_norm"] > 0 for line in steps] == [True, True]

"""GRPO with real vLLM and the Megatron worker, on mixtures of experts."""

import pytest

from tests.support import jobs
from tests.support.vllm_jobs import grpo

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(
    ("family", "sizes"), [("glm4_moe", {"moe_intermediate_size": 32}), ("gpt_oss", {"intermediate_size": 64})]
)
def test_vllm_samples_from_the_policy_after_each_step(in_vllm, model_folder, tmp_path, family, sizes):
    job = jobs.tiny_job(model_folder(family, head_dim=32, **sizes), tmp_path, 2)
    settings = ["policy.megatron_cfg.enabled=true", "policy.router_replay.enabled=true", "checkpointing.enabled=false"]
    in_vllm(grpo, [*job, *jobs.FEW_TOKENS, *settings])
    metrics = jobs.read_lines(tmp_path / "run" / "metrics.jsonl")
    assert [row["train/grad_norm"] > 0 for row in metrics] == [True] * 2
    assert all(1 <= row["train/token_mult_prob_error"] < 1.001 for row in metrics)

"""Small recipes in NeMo RL's keys, and a way to import them."""

from nemo_rl.algorithms.registry import ALGORITHMS
from nemo_rl.cli import main
from nemo_rl.config.compose import compose

COMMON = """
policy:
  model_name: some/model
  tokenizer: {name: "${policy.model_name}", chat_template_kwargs: null}
  precision: bfloat16
  max_total_sequence_length: 128
  train_global_batch_size: 4
  train_micro_batch_size: 2
  logprob_batch_size: 2
  max_grad_norm: 0.5
  dtensor_cfg: {enabled: true, tensor_parallel_size: 1, lora_cfg: {enabled: false, dropout: 0.1}}
  megatron_cfg:
    enabled: false
    apply_rope_fusion: true
    optimizer: {optimizer: adam, lr: 4.0e-6, min_lr: 1.0e-6, weight_decay: 0.2, adam_beta2: 0.9, clip_grad: 0}
    scheduler: {lr_decay_style: cosine, lr_decay_iters: 30, lr_warmup_iters: 10, lr_warmup_init: 1.0e-6}
  sequence_packing: {enabled: true, train_mb_tokens: "${mul:${policy.max_total_sequence_length}, 3}"}
  optimizer: {name: torch.optim.AdamW, kwargs: {lr: 3e-6, betas: [0.8, 0.9], fused: false}}
data:
  max_input_seq_length: ${policy.max_total_sequence_length}
  train: {dataset_name: DeepScaler}
checkpointing: {metric_name: "val:accuracy", higher_is_better: true, checkpoint_must_save_by: "00:01:30:00"}
logger: {monitor_gpus: true, wandb: {name: "run-${policy.model_name}"}}
"""
GRPO = """
defaults: ../common.yaml
grpo: {num_prompts_per_step: 2, num_generations_per_prompt: 4, use_leave_one_out_baseline: true, val_period: -1}
loss_fn: {reference_policy_kl_penalty: 0.02, reference_policy_kl_type: k3, kl_output_clamp_value: 10, ratio_clip_c: 3}
policy:
  generation: {backend: sglang, max_new_tokens: 500, top_k: -1, sglang_cfg: {tp_size: 2}}
data:
  default: {prompt_file: prompts/ask.txt, env_name: math, processor: math_hf_data_processor}
"""
PPO = """
defaults: ../common.yaml
ppo:
  num_prompts_per_step: 2
  num_generations_per_prompt: 4
  ppo_epochs: 2
  policy_training_start_step: 1
  adv_estimator: {name: gae, gae_lambda: 0.9, gae_gamma: 1, gae_lambda_value: null, length_adaptive_alpha: 0.0}
  reward_scaling: {enabled: true, source_min: 0, source_max: 1, target_min: -1, target_max: 1}
  reward_shaping: {enabled: true, overlong_buffer_length: 2, overlong_buffer_penalty: 0.5, max_response_length: 4}
  async_ppo: {enabled: false, max_trajectory_age_steps: 3, warmup_generation_lead_steps: 4}
loss_fn: {reference_policy_kl_penalty: 0, reference_policy_kl_type: k3, use_kl_in_reward: false}
value_loss_fn: {scale: 0.5, cliprange: 0.3}
policy:
  generation: {max_new_tokens: 6}
value:
  model_name: ${policy.model_name}
  tokenizer: {name: "${value.model_name}"}
  precision: ${policy.precision}
  max_total_sequence_length: ${policy.max_total_sequence_length}
  train_global_batch_size: 2
  train_micro_batch_size: 5
  max_grad_norm: 2
  reward_model_cfg: {enabled: true, reward_model_type: regression}
  dtensor_cfg: {enabled: true, lora_cfg: {enabled: false, dim: 4, target_modules: ["*.q_proj"]}}
  megatron_cfg:
    enabled: false
    optimizer: {optimizer: sgd, lr: 8.0e-6, min_lr: 4.0e-6, sgd_momentum: 0.7, clip_grad: 3}
    scheduler:
      {lr_decay_style: linear, lr_decay_iters: 7, lr_warmup_iters: 2, start_weight_decay: 0.3, end_weight_decay: 0.3}
  optimizer: {name: torch.optim.AdamW, kwargs: {lr: 1.0e-5}}
  scheduler: {name: torch.optim.lr_scheduler.CosineAnnealingLR, kwargs: {T_max: 5, eta_min: 1.0e-6}}
"""


def importer(tmp_path, capsys):
    """Make a function that imports a recipe. It returns the job and what was printed, or only the error."""
    (tmp_path / "recipes").mkdir()
    (tmp_path / "prompts").mkdir()
    (tmp_path / "common.yaml").write_text(COMMON)
    (tmp_path / "prompts/ask.txt").write_text("solve {}\n")

    def run(text, *overrides, algorithm="grpo", encoding="utf-8"):
        (tmp_path / "recipes/one.yaml").write_text(text, encoding)
        (out := tmp_path / "out.yaml").unlink(missing_ok=True)
        status = main(["import", str(tmp_path / "recipes/one.yaml"), *overrides, "--out", str(out)])
        printed = capsys.readouterr()
        assert out.exists() == (status == 0)
        return printed.err if status else (compose(ALGORITHMS[algorithm], [], str(out)), printed.out + printed.err)

    return run

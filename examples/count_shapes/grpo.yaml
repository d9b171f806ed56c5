# GRPO teaches SmolVLM to count shapes. docs/how-to/train-on-images.md has the commands.
grpo:
  max_num_steps: 60
  num_prompts_per_step: 9
  num_generations_per_prompt: 8
  val_period: 20
  max_val_samples: 180

policy:
  model_name: HuggingFaceTB/SmolVLM-256M-Instruct
  processor_kwargs:
    do_image_splitting: false  # one tile for an image, not seventeen
  generation:
    max_new_tokens: 8
  optimizer:
    kwargs:
      lr: 1.0e-5
  scheduler:
    name: linear

data:
  train:
    data_path: results/count_shapes/train.jsonl
  validation:
    data_path: results/count_shapes/validation.jsonl

checkpointing:
  save_period: 20

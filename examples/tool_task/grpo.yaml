# GRPO teaches the model which tool a problem needs. docs/how-to/train-with-tools.md has the commands.
grpo:
  max_num_steps: 20
  num_prompts_per_step: 6
  num_generations_per_prompt: 4
  max_rollout_turns: 3

policy:
  model_name: results/tool_task/sft
  generation:
    max_new_tokens: 48
  optimizer:
    kwargs:
      lr: 1.5e-5

data:
  train:
    data_path: results/tool_task/train.jsonl
  validation:
    data_path: results/tool_task/validation.jsonl

env:
  tools: examples/tool_task/tools.py:TOOLS

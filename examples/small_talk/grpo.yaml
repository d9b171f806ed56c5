# GRPO with credit for each turn, on a task in which one turn of eight matters.
# docs/how-to/reward-each-turn.md has the commands.
grpo:
  max_num_steps: 60
  num_prompts_per_step: 4
  num_generations_per_prompt: 8
  max_rollout_turns: 8
  adv_estimator:
    name: turn_returns

policy:
  model_name: results/small_talk/model
  generation:
    max_new_tokens: 4
  optimizer:
    kwargs:
      lr: 3.0e-4

data:
  train:
    data_path: results/small_talk/train.jsonl

env:
  user: examples/small_talk/task.py:user
  reward: examples/small_talk/task.py:repeats

cluster:
  runtime: local

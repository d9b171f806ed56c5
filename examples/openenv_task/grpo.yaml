# GRPO on a game that an OpenEnv server runs. docs/how-to/train-on-openenv.md has the commands.
grpo:
  max_num_steps: 5
  num_prompts_per_step: 2
  num_generations_per_prompt: 8
  max_rollout_turns: 5
  adv_estimator:
    name: turn_returns

policy:
  tokenizer:
    chat_template: examples/tool_task/template.jinja  # SmolLM2's template has no tools
  generation:
    max_new_tokens: 32

data:
  train:
    data_path: results/openenv_task/games.jsonl

env:
  environment: examples/openenv_task/remote_game.py:RemoteGame

cluster:
  runtime: local

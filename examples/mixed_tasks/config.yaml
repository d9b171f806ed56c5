# GRPO on three tasks at once, each with its own reward. run.py starts a stand-in judge, and then this job.
# With a judge of your own, from the top of the clone:
#   uv run nemo-rl grpo --config examples/mixed_tasks/config.yaml env.judge.base_url=URL env.judge.model=NAME
grpo:
  num_prompts_per_step: 4
  max_num_steps: 10
  max_val_samples: 32

data:
  train:
    - name: math
      dataset_name: arithmetic  # the built-in sums, which bring their validation rows
      weight: 2
      max_new_tokens: 16
    - name: code
      data_path: examples/mixed_tasks/code.jsonl
      split_validation_size: 8
      system_prompt: Reply with one Python function in a code block, and nothing else.
      max_new_tokens: 64
      env:
        reward: code
    - name: notes
      data_path: examples/mixed_tasks/notes.jsonl
      split_validation_size: 8
      prompt_template: "Write a short note to {person}, who has {favour}."
      max_new_tokens: 32
      env:
        reward: judge

env:
  judge:
    model: stand-in
    prompt: |
      Does this note thank its reader, and is it at most 20 words long? Answer with a score from 0 to 1.

      <note>{completion}</note>

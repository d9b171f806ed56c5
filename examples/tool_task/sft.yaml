# SmolLM2 has never seen a tool call. This teaches it the form. docs/how-to/train-with-tools.md has the commands.
policy:
  train_global_batch_size: 8
  tokenizer:
    chat_template: examples/tool_task/template.jinja
  optimizer:
    kwargs:
      lr: 1.0e-4

data:
  train:
    data_path: results/tool_task/sft.jsonl

logger:
  log_dir: results/tool_task/sft

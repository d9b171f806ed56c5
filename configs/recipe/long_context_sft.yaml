# @package _global_
# SFT on sequences of up to 128K tokens, sized for one node of eight 80 GB GPUs. Add data.train.data_path.
sft:
  max_num_epochs: 1
  val_period: 50

policy:
  model_name: meta-llama/Llama-3.1-8B-Instruct
  max_total_sequence_length: 131072
  optimizer:
    kwargs:
      lr: 1.0e-5
  scheduler:
    name: cosine
    warmup_steps: 10
  sequence_packing:
    scheduler: dynamic_cp
    max_seqlen_per_dp_cp_rank: 16384
  dtensor_cfg:
    context_parallel_size: 8
    activation_checkpointing: true

checkpointing:
  save_period: 50

cluster:
  gpus_per_node: 8

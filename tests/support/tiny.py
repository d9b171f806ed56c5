"""Tiny random models and a tokenizer, made on the spot. Nothing is downloaded."""

import random

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

CHARACTERS = "0123456789abcdefghijklmnopqrstuvwxyzW +?=.\n:"
VOCABULARY = ["<pad>", "<s>", "</s>", "<unk>", *CHARACTERS, "ab"]
EOS = 2
TEMPLATE = (
    "<s>{% for m in messages %}{{ m.role[0] }}:{{ m.content }}</s>{% endfor %}"
    "{% if add_generation_prompt %}a:{% endif %}"
)

# Large initial weights make attention and the soft caps matter, so that a wrong mask shows.
BASE = {"vocab_size": len(VOCABULARY), "initializer_range": 0.2, "pad_token_id": 0, "bos_token_id": 1}
BASE |= {"eos_token_id": EOS, "hidden_size": 32, "num_hidden_layers": 2, "max_position_embeddings": 256}
BLOCK = {"intermediate_size": 48, "num_attention_heads": 4, "num_key_value_heads": 2}
EXPERTS = {"moe_intermediate_size": 16, "num_experts": 4, "num_experts_per_tok": 2}
DELTA_NET = {"head_dim": 16, "layer_types": ["linear_attention", "full_attention"], "linear_num_key_heads": 2}
DELTA_NET |= {"linear_num_value_heads": 4, "linear_key_head_dim": 8, "linear_value_head_dim": 8}
MAMBA2 = {"mamba_n_heads": 4, "mamba_d_head": 16, "mamba_n_groups": 1, "mamba_d_state": 8, "mamba_chunk_size": 8}
GEMMA4 = BLOCK | {"head_dim": 8, "global_head_dim": 16, "sliding_window": 4, "hidden_size_per_layer_input": 8}
GEMMA4 |= {"vocab_size_per_layer_input": len(VOCABULARY), "num_hidden_layers": 4, "num_kv_shared_layers": 2}
GEMMA4 |= {"layer_types": ["sliding_attention", "full_attention"] * 2}
ARCHITECTURES = {
    "llama": BLOCK | {"tie_word_embeddings": True},
    "qwen2": BLOCK | {"use_sliding_window": True, "sliding_window": 4, "max_window_layers": 1},  # and biases
    "qwen3": BLOCK | {"head_dim": 16},
    "mistral": BLOCK | {"sliding_window": 4},
    "gemma2": BLOCK
    | {"head_dim": 8, "query_pre_attn_scalar": 4, "sliding_window": 4}
    | {"attn_logit_softcapping": 2.0, "final_logit_softcapping": 3.0},
    "gpt2": {"n_head": 4, "resid_pdrop": 0.1, "attn_pdrop": 0.1, "scale_attn_by_inverse_layer_idx": True},
    # A Mamba layer and an attention layer. With larger weights, merely rounding them moves its gradient by a tenth.
    "jamba": BLOCK
    | {"attn_layer_period": 2, "attn_layer_offset": 1, "num_experts": 1, "num_experts_per_tok": 1}
    | {"mamba_d_state": 16, "mamba_dt_rank": 16, "initializer_range": 0.1, "use_mamba_kernels": False},
    "lfm2": BLOCK | {"layer_types": ["conv", "full_attention"], "block_multiple_of": 8},
    "granite": BLOCK | {"logits_scaling": 4.0, "embedding_multiplier": 2.0, "attention_multiplier": 0.5},
    "cohere": BLOCK | {"logit_scale": 0.5},
    "olmo2": BLOCK,  # it norms queries across heads
    "phi": BLOCK,  # its head has a bias
    "qwen3_moe": BLOCK | EXPERTS | {"head_dim": 8},
    "qwen3_5_text": BLOCK | DELTA_NET,
    "qwen3_next": BLOCK | DELTA_NET | EXPERTS | {"shared_expert_intermediate_size": 16},
    "nemotron_h": BLOCK
    | {"layers_block_type": ["mamba", "moe", "attention", "mlp"], "head_dim": 8, "chunk_size": 8}
    | {"mamba_num_heads": 4, "mamba_head_dim": 8, "n_groups": 2, "ssm_state_size": 8, "n_routed_experts": 4}
    | {"num_experts_per_tok": 2, "moe_intermediate_size": 16, "moe_shared_expert_intermediate_size": 16},
    "bamba": BLOCK | MAMBA2 | {"attn_layer_indices": [1]},
    "gemma4_text": GEMMA4
    | {"enable_moe_block": True, "num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 16},
    "qwen3_5_moe_text": BLOCK | DELTA_NET | EXPERTS | {"shared_expert_intermediate_size": 16},
    "olmo_hybrid": BLOCK | DELTA_NET,
    "falcon_h1": BLOCK | MAMBA2 | {"mamba_d_ssm": 64, "head_dim": 8},
    "granitemoehybrid": BLOCK
    | MAMBA2
    | {"layer_types": ["mamba", "attention"], "num_local_experts": 4, "shared_intermediate_size": 16},
    "mamba": {"state_size": 8},
    "mamba2": {"num_heads": 4, "head_dim": 16, "state_size": 8, "n_groups": 2, "chunk_size": 8},
    "mixtral": BLOCK | {"num_local_experts": 4},
    "glm4_moe": BLOCK
    | {"head_dim": 16, "attention_bias": True, "use_qk_norm": True, "moe_intermediate_size": 16}
    | {"n_routed_experts": 4, "num_experts_per_tok": 2, "routed_scaling_factor": 1.5},
    "kimi_linear": BLOCK
    | EXPERTS
    | {"layer_types": ["linear_attention", "full_attention"], "num_key_value_heads": 4}
    | {"linear_head_dim": 8, "linear_num_heads": 2},
    "recurrent_gemma": BLOCK | {"block_types": ["recurrent", "attention"], "lru_width": 32},  # a recurrence of its own
    "bloom": {"n_head": 4},  # attention of its own, with ALiBi
    "gpt_oss": BLOCK | {"head_dim": 8, "num_local_experts": 4, "num_experts_per_tok": 2, "sliding_window": 4},
    # A chunked layer, and one that scales its queries by position. Neither shows within the self-check's probe.
    "llama4_text": BLOCK
    | {"head_dim": 8, "intermediate_size_mlp": 48, "moe_layers": [1], "num_local_experts": 4, "num_experts_per_tok": 2}
    | {"attention_chunk_size": 17, "no_rope_layers": [1, 0], "floor_scale": 21, "attn_scale": 0.5},
    "roberta": {"intermediate_size": 48, "num_attention_heads": 4, "is_decoder": True},  # a head of two layers
    "deepseek_v3": BLOCK  # its router has a persistent float32 buffer
    | {"num_key_value_heads": 4, "first_k_dense_replace": 1, "moe_intermediate_size": 16, "tie_word_embeddings": True}
    | {"n_routed_experts": 4, "num_experts_per_tok": 2, "n_group": 1, "topk_group": 1}
    | {"q_lora_rank": 8, "kv_lora_rank": 8, "qk_rope_head_dim": 8, "qk_nope_head_dim": 8, "v_head_dim": 8},
}
VARIED_NORMS = ("qwen2", "qwen3", "qwen3_moe", "mixtral", "deepseek_v3", "glm4_moe", "gpt_oss", "nemotron_h")


def tokenizer(template=TEMPLATE):
    ids = {token: index for index, token in enumerate(VOCABULARY)}
    core = Tokenizer(models.BPE(ids, merges=[("a", "b")], unk_token="<unk>"))
    core.pre_tokenizer = pre_tokenizers.Split("\x00", "isolated")
    core.decoder = decoders.Fuse()
    special = {"pad_token": "<pad>", "bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"}
    return PreTrainedTokenizerFast(tokenizer_object=core, chat_template=template, **special)


def save_model(folder, architecture, seed=0, **settings):
    torch.manual_seed(seed)
    config = AutoConfig.for_model(architecture, **BASE | ARCHITECTURES[architecture] | settings)
    model = AutoModelForCausalLM.from_config(config)
    with torch.no_grad():
        for name, tensor in model.state_dict().items():
            if name.endswith("bias"):
                tensor.normal_(0, 0.1)
            elif name.endswith("A_log"):
                tensor.uniform_(-4, -1)  # a slow decay, so that a lost state shows
            elif name.endswith("sinks"):
                tensor.normal_(1, 1)
            elif name.endswith(("norm.weight", "norm_f.weight", ".D")) and architecture in VARIED_NORMS:
                tensor.uniform_(0.5, 1.5)  # so that mixing up two norms shows
    model.save_pretrained(folder)
    tokenizer().save_pretrained(folder)
    return str(folder)


def tokens(length, seed):
    return random.Random(seed).choices(range(4, len(VOCABULARY)), k=length)


def conversations():
    """Tokens and masks with every kind of sharing: a system prompt, groups, equal completions, one that
    begins another, an empty one, a second turn, trailing context, and strangers."""
    system = tokens(6, 0)
    first, second = system + tokens(5, 1), system + tokens(3, 2)
    reply = tokens(7, 3)
    pairs = [(first, reply), (second, tokens(4, 4)), (first, reply), (first, reply[:3]), (first, [])]
    pairs += [
        (tokens(2, 5), tokens(1, 6)),
        (first, tokens(9, 7)),
        (second, tokens(1, 8)),
        (tokens(1, 9), tokens(22, 10)),
    ]
    sequences = [prompt + completion for prompt, completion in pairs]
    masks = [[0] * len(prompt) + [1] * len(completion) for prompt, completion in pairs]
    sequences.append(second + tokens(10, 11))
    masks.append([0] * len(second) + [1, 1, 0, 0, 0, 1, 1, 1, 0, 0])
    return sequences, masks


def nested(prompt=9, reply=14):
    """Tokens and masks with branches within branches, a branch from the middle of a prompt, runs that are shorter
    than a convolution, runs of one token that are continued and that are not, and a sequence of one fed token."""
    first, turn = tokens(prompt, 0), tokens(prompt, 0) + tokens(4, 1)
    sequences = [turn + tokens(reply, 2), [*turn, 4, 5, *tokens(5, 3)], [*turn, 4, 5, *tokens(3, 4)], [*turn, 4, 6, 7]]
    sequences += [[*first, 8, 9, 9, 9], [*first, 8, 10, 11], first[:5] + tokens(3, 5), first, tokens(11, 6), [12, 13]]
    return sequences, [[1] * len(sequence) for sequence in sequences]

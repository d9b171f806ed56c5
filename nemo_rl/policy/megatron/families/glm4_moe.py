"""GLM-4.5, GLM-4.6 and GLM-4.7 on the Megatron worker."""

from nemo_rl.policy.megatron.families.deepseek_v3 import DeepSeekExperts


class Glm4Moe(DeepSeekExperts):
    """DeepSeek-V3's experts, with grouped-query attention that rotates only some of a head's channels."""

    model_types = ("glm4_moe",)

    def sliding_window(self, layer: int) -> None:
        return None

    def rotary_width(self) -> int:
        return int(self.head_dim() * self.hf_config.rope_parameters.get("partial_rotary_factor", 1))

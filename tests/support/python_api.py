"""A tiny job's config and rows, for `nemo_rl.train` and `nemo_rl.evaluate`."""


def tiny_grpo(model, steps=1, prompts=1, generations=4):
    return {
        "cluster.runtime": "local",
        "policy.model_name": str(model),
        "policy.generation.max_new_tokens": 4,
        "grpo.max_num_steps": steps,
        "grpo.num_prompts_per_step": prompts,
        "grpo.num_generations_per_prompt": generations,
        "env.num_workers": 1,
        "logger.log_dir": "run",
    }


def prompts(count, first=0):
    return [{"prompt": f"what is {n}?", "number": n} for n in range(first, first + count)]

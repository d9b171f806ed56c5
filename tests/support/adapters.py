"""LoRA adapters for a generator: random ones, and the first small update of a real policy."""

from types import SimpleNamespace

import torch

from nemo_rl.algorithms.grpo import GRPOJob
from nemo_rl.algorithms.losses import negative_log_likelihood
from nemo_rl.api import run_job
from nemo_rl.batch import Batch, with_weights
from nemo_rl.config.compose import compose
from nemo_rl.nn import lora, pretrained
from nemo_rl.nn.sampling import Sampling
from nemo_rl.policy.driver import Policy
from tests.support import jobs, local, oracle, tiny
from tests.support.engines import Asked, sampled
from tests.support.ranks import OneRank, master_weights


def base_weights(folder):
    return pretrained.named_weights(pretrained.load_model(folder, torch.float32).requires_grad_(False))


def random_factors(folder, config, seed):
    model, generator = pretrained.meta_model(pretrained.load_config(folder)), torch.Generator().manual_seed(seed)
    return {
        name: 0.2 * (config.dim * config.scale**2) ** -0.25 * torch.randn(shape, generator=generator)
        for name, shape in lora.factor_shapes(model, config).items()
    }


def adapted_model(folder, config, factors):
    """The oracle's model, in the class that the policy trains."""
    model = pretrained.load_model(folder, torch.float32)
    layers = [name.removesuffix(lora.FACTORS[0]) for name in factors if name.endswith(lora.FACTORS[0])]
    by_layer = {layer: [factors[layer + suffix] for suffix in lora.FACTORS] for layer in layers}
    return oracle.add_lora(model, by_layer, config.scale)


class _Planned(Exception):
    """It ends a job where its workers would start, and holds their specs."""


def _specs(job):
    class Planning(local.Runtime):
        def start_model(self, name, spec, build=True):
            self.worker_spec = spec
            return local.Lasting(None)

        def start_engines(self, name, spec):
            raise _Planned(self.worker_spec, spec)

    try:
        with Planning().installed():
            run_job(job)
    except _Planned as planned:  # pytest.raises would keep the callers' frames, and so their engine, alive
        return planned.args


def gains_of_a_small_update(folder, refit, overrides=(), generation=None):
    """What one step of a bfloat16 GRPO job adds to its tokens' mean logprob: in generator, trainer and float32 oracle.

    `refit` takes the engine, the policy's worker and the engine's spec.
    """
    model = _model_without_small_weights(folder / "model")
    overrides = [*jobs.tiny_job(model, folder, 1), *overrides]
    overrides += ["policy.lora.enabled=true", "policy.precision=bfloat16", "policy.optimizer.kwargs.lr=1e-4"]
    worker_spec, engine_spec = _specs(compose(GRPOJob, overrides, {"policy": {"generation": generation or {}}}))
    workers, engine = OneRank().build(*worker_spec.make.args), engine_spec.make()
    policy = Policy(workers, config := worker_spec.make.args[0])

    def sample():
        refit(engine, workers.worker, engine_spec)
        return sampled(engine, Sampling(), [Asked(tiny.tokens(8, seed), 1, 1, seed) for seed in range(12)])

    sequences, masks, sampled_before = sample()
    batch = with_weights(Batch.from_sequences(sequences, masks), "token_mean")
    trained_before = policy.forward_backward(batch, Sampling(), negative_log_likelihood).outputs["logprobs"]
    policy.step()
    again, _, sampled_after = sample()
    same = torch.tensor([first == second for first, second in zip(sequences, again, strict=True)])
    trained_after = policy.logprobs(batch, Sampling())
    models = oracle.load(model), adapted_model(model, config.lora, master_weights(workers.worker))
    exact_before, exact_after = (torch.cat(oracle.all_logprobs(version, sequences, masks)) for version in models)
    gains = SimpleNamespace(
        generator=(sampled_after - sampled_before)[same].mean().item(),
        trainer=(trained_after - trained_before)[same].mean().item(),
        exact=(exact_after - exact_before)[same].mean().item(),
    )
    assert gains.trainer > 0.01
    return gains


def _model_without_small_weights(folder):
    """A small weight has fine steps in bfloat16, and so would take its part of a small update."""
    model = oracle.load(tiny.save_model(folder, "llama", hidden_size=256, intermediate_size=512))
    for weight in model.parameters():
        if weight.ndim == 2:
            weight.data = 3 / 64 * weight.data.sign()
    model.save_pretrained(folder)
    return str(folder)

"""`nemo_rl.connect` and the `Session` that it returns: named models on one set of devices."""

import atexit
from collections.abc import Callable, Mapping
from types import MappingProxyType
from typing import Any, Self

from nemo_rl.base.streams import warn
from nemo_rl.client.config import (
    SamplingPolicyConfig,
    SessionConfig,
    check_fits_ranks,
    check_suits_a_users_loop,
)
from nemo_rl.client.model import Model
from nemo_rl.client.model_info import ModelInfo
from nemo_rl.client.pool import WorkerPool
from nemo_rl.config.compose import ConfigArgument, compose_argument, nested
from nemo_rl.config.validation import validate
from nemo_rl.errors import UserError
from nemo_rl.generation.backends import EngineSpec
from nemo_rl.policy.backends import WorkerSpec, check_backend
from nemo_rl.policy.config import PolicyConfig
from nemo_rl.policy.optimizer import check_optimizer
from nemo_rl.runtime.start import plan_cluster, tune_process

POLICY = "policy"
_RESERVED_NAMES = ("generator",)  # messages and restarts use this name for the engines


def connect(config: ConfigArgument = None, *, seed: int = 42) -> "Session":
    """Start the workers of a policy, and return the session that holds it. Use it in a `with` block.

    Args:
        config: A dict of sections or dotted keys, a YAML file's path, or a list of "key=value". It has the sections
            `policy` and `cluster`.
        seed: Initialises LoRA adapters, and seeds the calls of `sample` that are given no seed.

    Raises:
        UserError: If the config is wrong, or the model cannot be loaded or laid out as it says.
    """
    if isinstance(config, Mapping):
        for section in nested(config).keys() - SessionConfig.model_fields.keys():
            raise UserError(f"{section} would be ignored: nemo_rl.connect takes only the sections policy and cluster.")
    if not isinstance(seed, int) or seed < 0:
        raise UserError(f"seed must be a whole number, 0 or more, not {seed!r:.80}.")
    settings = compose_argument(SessionConfig, config)
    check_suits_a_users_loop(settings.policy)
    tune_process(settings.cluster)
    layout = plan_cluster(settings.cluster, settings.policy.parallelism.fewest_ranks, settings.policy.generation)
    check_fits_ranks(settings.policy, layout.policy)
    info = open_model(settings.policy)
    session = Session(WorkerPool(settings.cluster, layout, warn), seed)
    try:
        session.start_models({POLICY: (settings.policy, info)})
    except BaseException:
        session.close()
        raise
    atexit.register(session.close)
    return session


def open_model(config: PolicyConfig) -> ModelInfo:
    """Read a model's files, and refuse settings that its workers could not run with. No weights are loaded."""
    if config.is_trained:
        check_optimizer(config.optimizer, config.section)
    info = ModelInfo.open(config)
    check_backend(config, info.config)
    return info


class Session:
    """Any number of named models that share one set of devices. `nemo_rl.connect` makes one, and a `Run` has one.

    Call it and its models from one thread.
    """

    def __init__(self, pool: WorkerPool, seed: int) -> None:
        self._pool = pool
        self._seed = seed
        self._models: dict[str, Model] = {}
        self.on_new_model: Callable[[Model], None] = lambda model: None  # lets a `Run` log and restore each model

    @property
    def policy(self) -> Model:
        """The model of the config's `policy` section."""
        return self._models[POLICY]

    @property
    def models(self) -> Mapping[str, Model]:
        """Every model, by its name."""
        return MappingProxyType(self._models)

    @property
    def num_ranks(self) -> int:
        """The number of processes that each model is laid out over."""
        return self._pool.layout.ranks

    def add_model(self, name: str, config: Mapping[str, Any] | None = None) -> Model:
        """Start another model on the policy's devices, with weights, an optimizer and a layout of its own.

        Args:
            name: Its name in `models`, which its keys start with in messages.
            config: The keys of the `policy` section, nested or dotted, such as `{"lora.enabled": True}`. Unset keys
                have their defaults, except that `model_name` defaults to the policy's.

        Raises:
            UserError: If the name is taken or the config is wrong. The session stays usable.
        """
        self._pool.check_is_open()
        if not (isinstance(name, str) and name.isidentifier() and name.isascii()) or name in _RESERVED_NAMES:
            raise UserError(f"{name!r:.80} cannot name a model. Use letters, digits and _, as in 'critic'.")
        if name in self._models:
            raise UserError(f"The session already has a model called {name}. Use session.models[{name!r}].")
        if not isinstance(config, Mapping | None):
            raise UserError(f"add_model takes a dict with the keys of the policy section, not {config!r:.80}.")
        values = nested(config or {})
        if values.keys() & {POLICY, name}:
            raise UserError('add_model takes keys without a section before them, such as {"model_name": ...}.')
        settings = validate(SamplingPolicyConfig, {"model_name": self.policy.config.model_name} | values, name)
        check_suits_a_users_loop(settings)
        check_fits_ranks(settings, self._pool.layout.policy)
        self.start_models({name: (settings, open_model(settings))})
        return self._models[name]

    def start_models(
        self,
        models: Mapping[str, tuple[PolicyConfig, ModelInfo]],
        policy_engine: EngineSpec | None = None,
        with_reference: bool = False,
    ) -> None:
        """Start the workers of models whose configs have been checked. This is for `connect` and for jobs.

        Args:
            policy_engine: If given, the policy's engines start now, instead of at the first `sample`.
            with_reference: Whether the policy's workers load a second copy of its starting weights at once.
        """
        specs = {}
        for name, (config, info) in models.items():
            located = config.named(name).model_copy(update={"model_name": info.name})
            specs[name] = WorkerSpec(located, with_reference and name == POLICY, self._seed)
        groups = self._pool.start(specs, {POLICY: policy_engine} if policy_engine else {})
        for name, (_, info) in models.items():
            self._models[name] = Model(specs[name].config, info, groups[name], self._pool, self._seed)
            self.on_new_model(self._models[name])

    def close(self) -> None:
        """End the workers and free their devices. Weights that were not saved or exported are gone."""
        atexit.unregister(self.close)
        self._pool.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

"""A quicker `hydra.compose`. The suite composes thousands of configs, and Hydra reads all of its files for each.

Hydra still merges the layers, once for each distinct set of them, and still applies each test's overrides. The tests in
tests/config/, and every job in a process of its own, use Hydra unchanged.
"""

import pickle

import hydra
from hydra._internal.config_loader_impl import ConfigLoaderImpl
from hydra.core.config_store import ConfigStore
from hydra.core.override_parser.overrides_parser import OverridesParser

_hydra_compose = hydra.compose
_merged_layers = {}


def compose(config_name=None, overrides=()):
    if config_name is None:  # a test's own use of Hydra
        return _hydra_compose(overrides=overrides)
    recipes = tuple(override for override in overrides if override.startswith("recipe="))
    stored = [repr(ConfigStore.instance().repo[f"{name}.yaml"].node) for name in ("class_defaults", "user_file")]
    key = (config_name, recipes, *stored)
    if key not in _merged_layers:
        _merged_layers[key] = pickle.dumps(_hydra_compose(config_name, list(recipes)))
    config = pickle.loads(_merged_layers[key])
    others = [override for override in overrides if override not in recipes]
    ConfigLoaderImpl._apply_overrides_to_config(OverridesParser.create().parse_overrides(others), config)
    return config

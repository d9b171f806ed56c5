"""The versions that the package allows."""

import tomllib
from importlib.metadata import version

from packaging.requirements import Requirement
from packaging.version import Version

from tests.support.jobs import ROOT


def allows(name, candidate):
    listed = map(Requirement, tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"])
    return next(requirement for requirement in listed if requirement.name == name).specifier.contains(candidate)


def neighbour(name, minors):
    installed = Version(version(name))
    return f"{installed.major}.{installed.minor + minors}"


def test_only_the_tested_minor_version_of_transformers_is_allowed():
    assert allows("transformers", version("transformers"))
    assert not allows("transformers", neighbour("transformers", -1))
    assert not allows("transformers", neighbour("transformers", 1))


def test_torch_is_allowed_from_the_oldest_supported_version_but_not_without_bound():
    assert allows("torch", "2.11") and allows("torch", version("torch"))
    assert not allows("torch", "2.99")

"""The reference of the Python API covers every public name. Sphinx fails on a name that no longer exists."""

import inspect
import pkgutil
import re

import nemo_rl
from tests.support.jobs import ROOT

OUTSIDE_THE_TOP_LEVEL = ["nemo_rl.packing.pack", "nemo_rl.envs.math.is_correct"]


def documented_names():
    pages = "".join(page.read_text() for page in ROOT.glob("docs/reference/api/*.md"))
    names = re.findall(r"^\.\. auto(?:class|exception|function):: ([\w.:]+)", pages, re.MULTILINE)
    return {name.replace("::", ".") for name in names}


def public_names():
    """A public module, such as `nemo_rl.losses`, stands for the functions and classes that it defines."""
    names = list(OUTSIDE_THE_TOP_LEVEL)
    for name in nemo_rl.__all__:
        value = getattr(nemo_rl, name)
        if not inspect.ismodule(value):
            names.append(f"nemo_rl.{name}")
            continue
        for member_name, member in vars(value).items():
            is_defined_here = getattr(member, "__module__", None) == value.__name__
            is_code = inspect.isfunction(member) or inspect.isclass(member)
            if is_code and is_defined_here and not member_name.startswith("_"):
                names.append(f"nemo_rl.{name}.{member_name}")
    return names


def test_every_public_name_is_in_the_reference():
    assert set(public_names()) - documented_names() == set()


def test_every_name_in_the_reference_has_a_docstring():
    assert [name for name in documented_names() if not pkgutil.resolve_name(name).__doc__] == []

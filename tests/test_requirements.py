"""Every requirement has a bounded range, and the versions that the tests run lie within it."""

import tomllib
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from packaging.version import Version

ROOT = Path(__file__).parents[1]
PYPROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())
PROJECT = PYPROJECT["project"]
GROUPS = {"build": PYPROJECT["build-system"]["requires"], "base": PROJECT["dependencies"]}
GROUPS |= PROJECT["optional-dependencies"]
#: constraints.txt has no pins for these: pip builds in an environment of its own, and flash-attn needs a GPU.
UNPINNED_GROUPS = {"build", "flash", "flash2"}


def requirements(group):
    return [each for each in map(Requirement, GROUPS[group]) if each.name != PROJECT["name"]]


def pins(file):
    lines = [line.split("==") for line in (ROOT / file).read_text().splitlines() if line and not line.startswith("#")]
    return {canonicalize_name(name): Version(version) for name, version in lines}


@pytest.mark.parametrize("group", GROUPS)
def test_every_requirement_has_both_bounds(group):
    for requirement in requirements(group):
        operators = {each.operator for each in requirement.specifier}
        assert operators >= {">=", "<"} or operators == {"=="}, requirement


@pytest.mark.parametrize("group", [each for each in GROUPS if each not in UNPINNED_GROUPS])
def test_the_pins_lie_within_the_ranges(group):
    pinned = pins("constraints.txt")
    for requirement in requirements(group):
        assert pinned[canonicalize_name(requirement.name)] in requirement.specifier, requirement


def test_the_range_of_pytorch_ends_at_the_newest_that_is_tested():
    newest = pins("requirements-newest.txt")["torch"]
    [torch] = (each for each in requirements("base") if each.name == "torch")
    assert newest in torch.specifier
    assert f"{newest.major}.{newest.minor + 1}" not in torch.specifier

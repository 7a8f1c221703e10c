"""constraints.txt holds each pin where it has a wheel, and nowhere else."""

from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet

LINES = (Path(__file__).parents[2] / "constraints.txt").read_text("utf-8").splitlines()
PINS = [Requirement(text) for line in LINES if (text := line.partition("#")[0].strip())]
SYSTEMS = ["linux", "darwin", "win32"]
BUILT_FOR_EACH_PYTHON = {"torch", "triton", "numba"}


def allowed(python, system):
    """For each package that is pinned there, the versions that pip may take."""
    versions = {}
    for pin in PINS:
        if not pin.marker or pin.marker.evaluate(
            {"python_version": python, "sys_platform": system}
        ):
            versions[pin.name] = versions.get(pin.name, SpecifierSet()) & pin.specifier
    return versions


@pytest.mark.parametrize("python", ["3.11", "3.14", "3.15"])
def test_on_linux_every_package_has_one_exact_pin(python):
    versions = allowed(python, "linux")
    assert versions.keys() == {pin.name for pin in PINS}
    assert all([each.operator for each in pins] == ["=="] for pins in versions.values())


@pytest.mark.parametrize("system", SYSTEMS)
def test_python_3_15_gets_releases_that_were_built_for_it(system):
    first_with_a_wheel = {"torch": "2.15", "triton": "3.9"}
    for name, first in first_with_a_wheel.items():
        (pin,) = allowed("3.15", system)[name]
        assert pin.version in SpecifierSet(f">={first}")


def test_macos_13_may_take_the_last_torch_that_was_built_for_it():
    assert "2.11.0" in allowed("3.13", "darwin")["torch"]


@pytest.mark.parametrize("system", SYSTEMS)
def test_a_future_python_is_not_held_to_builds_for_older_ones(system):
    assert not allowed("3.99", system).keys() & BUILT_FOR_EACH_PYTHON

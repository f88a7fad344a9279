import os
import subprocess
import sys
import tomllib
import zipfile
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from finetune.runtime.libraries import OLDEST
from tests.notebooks import overlays

ROOT = Path(__file__).parents[1]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]


def test_every_dependency_has_a_pin_that_it_accepts():
    pins = dict(line.split("==") for line in (ROOT / "pins.txt").read_text().splitlines() if not line.startswith("#"))
    extras = [each for extra in PROJECT["optional-dependencies"].values() for each in extra]
    for needed in map(Requirement, PROJECT["dependencies"] + extras):
        assert needed.name == "finetune" or pins[canonicalize_name(needed.name)] in needed.specifier


@pytest.mark.parametrize("notebook", overlays.NOTEBOOKS)
def test_pip_would_keep_what_a_notebook_has(notebook):
    has = dict(each.split("==") for each in [*overlays.pins("both"), *overlays.pins(notebook), "torch==2.10.0+cu128"])
    needed = [each for each in map(Requirement, PROJECT["dependencies"]) if each.name in has]
    assert {each.name for each in needed} >= OLDEST.keys()
    assert [each.name for each in needed if has[each.name] not in each.specifier] == []


def test_the_floors_that_are_checked_at_run_time_are_pips():
    assert {f"{name}>={version}" for name, version in OLDEST.items()} <= set(PROJECT["dependencies"])


def test_the_wheel_holds_everything_and_works_away_from_the_checkout(tmp_path):
    wheels = pytest.importorskip("hatchling.builders.wheel")
    (wheel,) = wheels.WheelBuilder(str(ROOT)).build(directory=str(tmp_path), versions=["standard"])
    with zipfile.ZipFile(wheel) as archive:
        archive.extractall(tmp_path / "site")
        packed = {name for name in archive.namelist() if ".dist-info/" not in name}
    places = {"finetune": "", "hydra_plugins": "", "conf": "finetune/"}
    files = [(prefix, path) for folder, prefix in places.items() for path in (ROOT / folder).rglob("*.*")]
    assert packed == {prefix + str(path.relative_to(ROOT)) for prefix, path in files if path.suffix != ".pyc"}
    # A regular package of that name would hide every other Hydra plug-in.
    assert "hydra_plugins/__init__.py" not in packed

    (tmp_path / "site/finetune/conf/recipe/packed.yaml").write_text("# @package _global_\nseed: 77")
    settings = ["data.train=a.csv", "data.text=text", "data.targets=score", "recipe=packed", "--show-config"]
    environment = os.environ | {"PYTHONPATH": str(tmp_path / "site")}
    shown = subprocess.check_output(
        [sys.executable, "-m", "finetune", "train", *settings], cwd=tmp_path, env=environment
    )
    assert b"seed: 77" in shown

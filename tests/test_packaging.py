import os
import subprocess
import sys
import tomllib
import zipfile
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

ROOT = Path(__file__).parents[1]


def test_every_dependency_has_a_pin_that_it_accepts():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    pins = dict(line.split("==") for line in (ROOT / "pins.txt").read_text().splitlines() if not line.startswith("#"))
    extras = [each for extra in project["optional-dependencies"].values() for each in extra]
    for needed in map(Requirement, project["dependencies"] + extras):
        assert needed.name == "finetune" or pins[canonicalize_name(needed.name)] in needed.specifier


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

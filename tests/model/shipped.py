"""The shipped poolings and losses, so that a new YAML file is tested with no further change."""

from pathlib import Path

import yaml

CONF = Path(__file__).parents[2] / "conf"


def group(name):
    """Each option of a config group, by name."""
    return {file.stem: yaml.safe_load(file.read_text()) for file in sorted((CONF / name).glob("*.yaml"))}

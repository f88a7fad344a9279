import shutil
from pathlib import Path

import pytest

import finetune
from finetune.errors import UserError
from tests.runs import made

STORED = Path(__file__).parents[1] / "stored" / "format-2"


def damage(folder, pattern):
    """Remove, and then truncate, each file in turn."""
    files = [each for each in sorted(folder.glob(pattern)) if each.is_file()]
    assert files
    for file in files:
        content = file.read_bytes()
        file.unlink()
        yield file
        file.write_bytes(content[:-9])
        yield file
        file.write_bytes(content)


@pytest.fixture
def runs(tmp_path):
    return shutil.copytree(STORED, tmp_path / "runs")


@pytest.mark.parametrize(
    ("run", "pattern"),
    [
        ("train", "train/fold-1/backbone/*"),
        ("adapter", "adapter/fold-1/*/*"),
        ("rescore", "train/fold-0/head.safetensors"),
        ("probe", "probe/fold-0/head.safetensors"),
    ],
)
def test_a_missing_or_truncated_file_is_not_exported(runs, run, pattern, tmp_path):
    for file in damage(runs, pattern):
        with pytest.raises(UserError, match=f"{file.name}|lost some weights"):
            finetune.export(runs / run, out=tmp_path / "bundle")
        assert not (tmp_path / "bundle").exists()


def test_a_damaged_export_is_not_called_complete(runs, tmp_path):
    out = finetune.export(runs / "train", out=tmp_path / "bundle")
    for pattern in ("fold-0/**/*", "*.whl", "config.yaml"):
        for file in damage(out, pattern):
            with pytest.raises(UserError, match=f"not whole: .*{file.name}"):
                finetune.export(runs / "train", out=out)

    (out / "README.md").write_text("My own words.")
    before = made.contents(out)
    finetune.export(runs / "train", out=out)
    assert made.contents(out) == before

    (out / "export.json").unlink()
    finetune.export(runs / "train", out=out)
    for _ in damage(out, "fold-0/backbone/model.safetensors"):
        with pytest.raises(UserError, match=r"not whole.*model\.safetensors"):
            finetune.export(runs / "train", out=out)

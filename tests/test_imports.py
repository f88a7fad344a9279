"""A folder imports only from those below it, and heavy libraries load only where they are needed."""

import ast
import subprocess
import sys
import traceback
from collections import Counter
from graphlib import TopologicalSorter
from pathlib import Path

import finetune
from finetune import cli
from tests import tiny

ROOT = Path(__file__).parents[1]
# From the bottom up. Parts on one line may not import each other.
LAYERS = [
    ["errors", "launcher", "__version__"],
    ["console"],
    ["config", "commands", "metrics", "runtime"],
    ["tasks", "tables", "data"],
    ["runs"],
    ["model", "trust"],
    ["fast", "inference"],
    ["training", "probes", "ensemble"],
    ["reporting", "exporting", "sweep"],
    ["compose"],
    ["api", "cli"],
    ["__init__", "__main__"],
]
HEIGHTS = {name: height for height, names in enumerate(LAYERS) for name in names}


def imports():
    """(file, the part of the package that it is in, a module or name that it imports)"""
    for path in sorted((ROOT / "finetune").rglob("*.py")):
        file = path.relative_to(ROOT)
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import | ast.ImportFrom):
                start = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
                yield from ((str(file), Path(file.parts[1]).stem, start + each.name) for each in node.names)


def test_a_part_imports_only_from_below():
    ours = [(file, part, name.split(".")[1]) for file, part, name in imports() if name.startswith("finetune.")]
    assert len(ours) > 100
    assert [(file, used) for file, part, used in ours if used != part and HEIGHTS[used] >= HEIGHTS[part]] == []


def test_there_is_no_import_circle():
    modules = {file.removesuffix(".py").replace("/", "."): set() for file, _, _ in imports()}
    for file, _, name in imports():
        modules[file.removesuffix(".py").replace("/", ".")] |= {name, name.rpartition(".")[0]} & modules.keys()
    assert sum(map(len, modules.values())) > 100
    TopologicalSorter(modules).prepare()


def test_no_two_modules_share_a_name():
    names = Counter(path.name for path in (ROOT / "finetune").rglob("[!_]*.py"))
    assert [name for name, count in names.items() if count > 1] == []


def test_training_reaches_the_backward_pass_through_few_files(backbone, tmp_path, monkeypatch):
    def backward(*arguments):
        crossed.update(frame.filename for frame in traceback.extract_stack())

    crossed = set()
    monkeypatch.setattr("torch.Tensor.backward", backward)
    tiny.table(8).to_csv(tmp_path / "train.csv")
    data = [f"data.train={tmp_path / 'train.csv'}", "data.text=text", "data.targets=score", "cv.folds=0"]
    assert cli.main(["train", *data, f"model.backbone={backbone()}", f"out={tmp_path / 'run'}"]) == 0
    assert 0 < sum(Path(each).is_relative_to(ROOT / "finetune") for each in crossed) <= 5


def test_libraries_stay_in_their_parts():
    def users(*libraries):
        return {part for _, part, name in imports() if name.split(".")[0] in libraries}

    assert users("hydra", "omegaconf") == {"compose"}
    assert users("optuna") == {"sweep"}
    assert users("wandb") == {"training"}
    assert not users("torch", "transformers") & {"config", "metrics", "runs", "tasks", "ensemble", "reporting", "sweep"}
    assert {file for file, _, name in imports() if "hydra._internal" in name} == {"finetune/compose/groups.py"}


def loaded_by(code, folder):
    script = f"import os, sys, finetune; os.chdir({str(folder)!r}); {code}; print(*sys.modules)"
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, cwd=ROOT)
    assert done.returncode == 0, done.stderr
    return set(done.stdout.splitlines()[-1].split())


def test_prediction_and_blending_load_only_what_they_need(backbone, tmp_path):
    for seed in (0, 1):
        settings = [f"model.backbone={backbone()}", "cv.folds=2", "train.epochs=1", f"seed={seed}"]
        finetune.train(tiny.table(12), "text", "score", out=tmp_path / f"run{seed}", overrides=settings)
    predicting = loaded_by("finetune.load('run0').predict(['a clear essay'])", tmp_path)
    assert "torch" in predicting and not predicting & {"hydra", "omegaconf", "wandb", "datasets", "optuna"}
    blending = loaded_by("from finetune.cli import main; assert main(['blend', 'runs=run?']) == 0", tmp_path)
    assert not blending & {"torch", "transformers", "sklearn", "hydra"}

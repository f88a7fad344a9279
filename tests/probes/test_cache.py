import subprocess
import sys
from pathlib import Path

import pandas as pd
import pytest

from finetune.config.data import Data
from finetune.config.probes import Embed
from finetune.probes.cache import EmbeddingCache, cache_folder
from finetune.probes.embedder import Embedder
from tests import tiny
from tests.probes.probes import SPANS, mentions, run_probe


@pytest.fixture
def computed(monkeypatch):
    """The row count of each table that goes through a backbone."""
    counts, embed = [], Embedder.embed

    def counted(self, batcher, advance):
        counts.append(len(batcher.costs))
        return embed(self, batcher, advance)

    monkeypatch.setattr(Embedder, "embed", counted)
    return counts


def test_other_heads_labels_folds_and_fewer_layers_reuse_the_embeddings(tmp_path, backbone, computed):
    run_probe(tmp_path, backbone(), tiny.table(), {"embed.pooling": ["max", "mean"]})
    rows = tiny.table().assign(id=range(40))
    changes = {"embed.layers": [-1, 1], "head.kind": "kernel", "data.targets": "size", "cv.seed": 1}
    changes |= {"data.test": tiny.table(7, seed=1)}
    cached = run_probe(tmp_path, backbone(), rows, changes | {"out": tmp_path / "cached"})
    assert computed == [40, 7]
    pd.testing.assert_frame_equal(cached.oof, run_probe(tmp_path / "fresh", backbone(), rows, changes).oof)


def test_whatever_changes_the_embeddings_misses_the_cache(tmp_path, backbone, computed):
    rows = mentions(12).assign(score=range(12))
    variants = [
        {},
        {"embed.layers": [1]},
        {"embed.pooling": "last"},
        {"embed.max_length": 6},
        {"embed.max_length": 6, "data.cut": "end"},
        {"data.normalize": False},
        {"embed.precision": "bf16"},
        {"embed.spans": SPANS},
        {"embed.spans": dict(reversed(SPANS.items()))},
        {"embed.spans": SPANS, "data.train": rows.assign(at=rows["at"] - 3)},
        {"data.replace": [["the", "a"]]},
        {"data.text": ["text", "a_word"]},
        {"data.text": ["a_word", "text"]},
        {"data.text": [], "data.template": {"all": "essay: {text}"}},
        {"data.train": rows[::-1]},
        {"data.train": rows.assign(text=rows["text"] + "!")},
        {"model.backbone": backbone("roberta")},
    ]
    for count, changes in enumerate(variants, start=1):
        run_probe(
            tmp_path, backbone(), rows, {"embed.layers": [0], "cv.folds": 0, "out": tmp_path / str(count)} | changes
        )
        assert len(computed) == count, changes


def test_a_damaged_file_is_computed_again(tmp_path, backbone, computed):
    first = run_probe(tmp_path, backbone(), tiny.table())
    file = next((tmp_path / "cache").rglob("mean-2.safetensors"))
    file.write_bytes(file.read_bytes()[:-9])
    for name in ("second", "third"):
        pd.testing.assert_frame_equal(
            run_probe(tmp_path, backbone(), tiny.table(), {"out": tmp_path / name}).oof, first.oof
        )
    assert computed == [40, 40]


def test_a_new_revision_of_a_hub_model_has_its_own_place(tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    model, folders = tmp_path / "models--some--model", set()
    (model / "refs").mkdir(parents=True)
    for commit in ("a" * 40, "b" * 40):
        (model / "snapshots" / commit).mkdir(parents=True)
        (model / "snapshots" / commit / "config.json").write_text("{}")
        (model / "refs/main").write_text(commit)
        folders.add(EmbeddingCache("some/model", "some/model", Data(), Embed()).folder)
    assert len(folders) == 2


def test_the_setting_outranks_the_variables(monkeypatch):
    monkeypatch.delenv("FINETUNE_EMBEDDINGS", raising=False)
    monkeypatch.setenv("XDG_CACHE_HOME", "/xdg")
    assert cache_folder(Embed()) == Path("/xdg/finetune/embeddings")
    monkeypatch.setenv("FINETUNE_EMBEDDINGS", "/ours")
    assert (cache_folder(Embed()), cache_folder(Embed(cache="/set"))) == (Path("/ours"), Path("/set"))


def test_a_probe_on_cached_embeddings_imports_no_heavy_library(tmp_path, backbone):
    run_probe(tmp_path, backbone(), tiny.table())
    script = f"""
import sys
from pathlib import Path
from tests.probes.probes import run_probe, tiny
folder = Path({str(tmp_path)!r})
run_probe(folder, {backbone()!r}, tiny.table(), {{"head.kind": "kernel", "out": folder / "b"}})
assert not sys.modules.keys() & {{"torch", "transformers", "sklearn"}}
"""
    subprocess.run([sys.executable, "-c", script], check=True, cwd=Path(__file__).parents[2])
    assert (tmp_path / "b/oof.csv").exists()

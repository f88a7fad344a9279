import shutil
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest

from finetune.config.training import Checkpoint, Infer, Model, RescoreConfig, Train
from finetune.errors import UserError
from finetune.runs.identity import start_run
from finetune.runs.run import Run
from tests.runs import made

ROWS = made.labelled(20)


def start(config, rows=ROWS, test=None, **options):
    return start_run("train", config, rows, test, name="org/model", **options)


def test_a_new_run_is_incomplete_and_has_a_default_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run = start(made.config_for(None, ROWS))
    assert str(run) == f"runs/model-{run.identity[:8]}"
    assert (run.kind, run.complete, run.oof, run.test_rows) == ("train", False, None, None)
    assert run.model_names == [f"fold-{fold}" for fold in range(5)]
    assert run.rows.equals(ROWS)
    assert run.config["train"]["epochs"] == Train.epochs


def test_settings_that_leave_results_alone_are_outside_the_identity(tmp_path):
    config = made.config_for(tmp_path / "a", ROWS)
    other = replace(
        config,
        data=replace(config.data, train="elsewhere.csv", encoding="cp1252"),
        cv=replace(config.cv, only=[1]),
        train=Train(token_budget=99, parallel="folds"),
        checkpoint=Checkpoint(every_steps=3),
        fast="off",
    )
    first = start(config)
    before = made.contents(tmp_path)
    assert start(other).identity == first.identity
    assert made.contents(tmp_path) == before
    assert start(replace(other, out=str(tmp_path / "b"))).identity == first.identity


def test_a_backbone_folder_counts_by_its_fingerprint_and_may_move(tmp_path):
    config = made.config_for(tmp_path, ROWS, model=Model(backbone="/old/place"))
    first = start(config, inputs={"model.backbone": "abc"})
    moved = replace(config, model=Model(backbone="/new/place"))
    again = start(moved, inputs={"model.backbone": "abc"})
    assert (again.identity, again.config["model"]["backbone"]) == (first.identity, "/new/place")
    with pytest.raises(UserError, match=r'model\.backbone: "abc" there, "xyz" now'):
        start(moved, inputs={"model.backbone": "xyz"})


@pytest.mark.parametrize(
    ("change", "rows", "test", "shown"),
    [
        ({"train": Train(lr=1e-3)}, ROWS, None, r"train\.lr: 2e-05 there, 0\.001 now"),
        ({}, ROWS.assign(a=ROWS["a"] + 1), None, "training rows"),
        ({}, ROWS.assign(fold=ROWS["fold"][::-1].to_numpy()), None, "training rows: their .* folds differ"),
        ({}, ROWS, ROWS[["id", "text"]], "test rows: null there"),
    ],
)
def test_another_identity_is_refused_and_changes_nothing(tmp_path, change, rows, test, shown):
    config = made.config_for(tmp_path, ROWS)
    start(config)
    before = made.contents(tmp_path)
    with pytest.raises(UserError, match=shown):
        start(replace(config, **change), rows, test)
    assert made.contents(tmp_path) == before


def test_the_order_of_a_templates_parts_counts_and_is_kept(tmp_path):
    def with_parts(out, *names):
        config = made.config_for(tmp_path / out, ROWS)
        return start(replace(config, data=replace(config.data, text=[], template=dict.fromkeys(names, "{text}"))))

    assert with_parts("1", "z", "a").identity != with_parts("2", "a", "z").identity
    assert list(Run(tmp_path / "1").data.template) == ["z", "a"]


def test_a_folder_of_other_files_is_left_untouched(tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    with pytest.raises(UserError, match=r"holds other files, such as notes\.txt"):
        start(made.config_for(tmp_path, ROWS))
    assert [path.name for path in tmp_path.iterdir()] == ["notes.txt"]


def test_many_may_start_the_same_run_at_once_but_only_one_of_two_runs_wins(tmp_path):
    def attempt(seed):
        try:
            return start(made.config_for(tmp_path, ROWS, seed=seed)).identity
        except UserError as error:
            assert "holds another run" in str(error)

    with ThreadPoolExecutor(8) as threads:
        results = list(threads.map(attempt, [0, 1] * 4))
    assert results.count(Run(tmp_path).identity) == results.count(None) == 4
    assert Run(tmp_path).rows.equals(ROWS)


def test_a_start_that_was_killed_halfway_is_finished(tmp_path):
    start(made.config_for(tmp_path, ROWS))
    for name in ("rows.parquet", "metrics.json", "config.yaml"):
        (tmp_path / name).unlink()
    assert not Run(tmp_path).complete
    assert start(made.config_for(tmp_path, ROWS)).rows.equals(ROWS)


def test_sources_are_found_by_relative_path_and_refused_once_changed(tmp_path):
    source = made.ours(tmp_path / "old/a", ROWS, made.noisy(ROWS, 1, 0))
    config = RescoreConfig(infer=Infer(99), out=str(tmp_path / "old/b"))
    start_run("rescore", config, ROWS, None, name="b", sources={"source": [source]}, inherited=source.config)
    (tmp_path / "old").rename(tmp_path / "new")
    run = Run(tmp_path / "new/b")
    assert [each.path for each in run.sources("source")] == [(tmp_path / "new/a").resolve()]
    assert (run.data.targets, run.config["infer"]["max_length"]) == (["a", "b"], 99)

    shutil.rmtree(tmp_path / "new/a")
    with pytest.raises(UserError, match="which is not there"):
        run.sources("source")
    made.ours(tmp_path / "new/a", ROWS, made.noisy(ROWS, 1, 1))
    with pytest.raises(UserError, match="has changed since"):
        run.sources("source")


@pytest.mark.parametrize("part", ["fold-0", "fold-0/backbone"])
def test_a_part_of_a_run_points_to_the_whole(tmp_path, part):
    run = start(made.config_for(tmp_path, ROWS))
    (run.path / part).mkdir(parents=True)
    with pytest.raises(UserError, match=f'Name the whole: ".*{run.path.name}"'):
        Run(run.path / part)

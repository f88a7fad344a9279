import errno
import os
import shutil
import subprocess
import sys
import threading
from pathlib import Path

import pandas as pd
import pyarrow as pa
import pytest
from filelock import FileLock
from pyarrow import parquet

import finetune
from finetune import cli
from finetune.errors import UserError
from finetune.inference import corpus, scoring
from finetune.inference.pace import estimated_rows
from tests import tiny

ROWS = tiny.table(24, seed=3)[["id", "text", "topic"]]
NAMES = [f"part-{index}.parquet" for index in range(6)]


@pytest.fixture(autouse=True)
def shards(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(scoring, "CHUNK_ROWS", 3)
    Path("in").mkdir()
    for index, name in enumerate(NAMES):
        ROWS[4 * index : 4 * index + 4].to_parquet(f"in/{name}", index=False)


@pytest.fixture
def rewritten(folds):
    """Scores in/ into out/, and gives the names of the outputs that this wrote."""

    def score(run=None, source="in", **settings):
        before = {path.name: path.stat().st_mtime_ns for path in Path("out").glob("[!.]*")}
        finetune.predict(run or folds(), source, output="out/", **settings)
        paths = sorted(Path("out").glob("[!.]*"))
        return [path.name for path in paths if path.stat().st_mtime_ns != before.get(path.name)]

    return score


def assert_scored(run, rows=ROWS):
    expected = finetune.load(run).predict(rows).reset_index(drop=True)
    pd.testing.assert_frame_equal(pd.read_parquet("out"), expected, rtol=1e-5)


def test_finished_shards_are_skipped_and_each_model_is_loaded_once(folds, rewritten, loads):
    run = folds()
    loads.clear()
    assert rewritten() == NAMES
    Path("out", NAMES[2]).unlink()
    assert len(loads) == 2
    assert rewritten(source="in/*.parquet") == [NAMES[2]]
    shutil.copytree("in", "copy")
    assert rewritten(source="copy", fast="off") == [] and len(loads) == 4
    assert_scored(run)


def test_stale_shards_are_scored_again(folds, rewritten):
    rows = ROWS.copy()
    rewritten()
    for settings in ({"models": ["fold-0"]}, {"keep": ["topic"]}, {"text": "topic"}, {}, {"run": folds(5, "lora")}):
        assert rewritten(**settings) == NAMES
    rewritten()
    rows.loc[:3, "text"] = rows["text"][:4][::-1].to_numpy()
    status = Path("in", NAMES[0]).stat()
    rows[:4].to_parquet(f"in/{NAMES[0]}", index=False)
    os.utime(f"in/{NAMES[0]}", ns=(status.st_atime_ns, status.st_mtime_ns))
    assert rewritten() == NAMES[:1]
    assert_scored(folds(), rows)


def test_bad_shards_are_reported_at_the_end_and_lose_no_other(folds, capsys):
    Path("in", NAMES[0]).write_bytes(b"cut short")
    ROWS[4:8].assign(id=["a", "b", "c", ""]).to_parquet(f"in/{NAMES[1]}")
    ROWS[:0].to_parquet("in/empty.parquet")
    Path("out").mkdir()
    (labels := ROWS[8:12][["id"]].assign(score=1.0)).to_parquet(f"out/{NAMES[2]}")
    assert cli.main(["predict", f"run={folds()}", "input=in/*.parquet", "output=out/"]) == 1
    error = capsys.readouterr().err
    for part in ("3 of 7 shards", "part-0.parquet is damaged", "part-1.parquet, position 3", "would overwrite"):
        assert part in error
    pd.testing.assert_frame_equal(pd.read_parquet(f"out/{NAMES[2]}"), labels)
    Path("out", NAMES[2]).unlink()
    assert_scored(folds(), ROWS[12:])


def test_a_shard_that_cannot_be_written_loses_no_other(folds):
    Path("in/a").mkdir()
    shutil.copy(f"in/{NAMES[0]}", "in/a")
    Path("out", NAMES[1]).mkdir(parents=True)
    Path("out/a").write_text("in the way")
    with pytest.raises(UserError, match=r"(?s)2 of 7 shards.*Cannot write out/a.*out/part-1") as raised:
        finetune.predict(folds(), "in", output="out/")
    assert "earlier command" not in str(raised.value)
    Path("out/a").unlink()
    assert_scored(folds(), ROWS.drop(range(4, 8)))


def test_a_full_disk_or_a_damaged_model_is_no_shards_fault(folds, monkeypatch):
    def full(frames, path):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    weights = shutil.copytree(folds(), Path("run")) / "fold-1/backbone/model.safetensors"
    weights.write_bytes(weights.read_bytes()[:100])
    with pytest.raises(UserError, match="fold-1") as raised:
        finetune.predict("run", "in", output="out/")
    assert "shards" not in str(raised.value)
    monkeypatch.setattr(corpus, "writer_for", lambda path: full)
    with pytest.raises(UserError, match=r"^The disk is full"):
        finetune.predict(folds(), "in", output="out/")


def kept_in_parquet(*columns):
    for name, cells in zip(NAMES, columns, strict=False):
        parquet.write_table(pa.table({"id": [name], "text": ["clear"], "k": cells}), name)
    return NAMES[: len(columns)]


@pytest.mark.parametrize("columns", [([1], [1.5]), ([None], [2], [None]), ([None], [[]], [["a"]])])
def test_kept_columns_get_a_type_that_holds_every_input(folds, columns):
    out = finetune.predict(folds(), kept_in_parquet(*columns), output="all.parquet", keep=["k"])
    assert parquet.read_table(out)["k"].to_pylist() == [cell for (cell,) in columns]


def test_a_shards_empty_column_and_a_frames_late_values_keep_their_types(folds):
    finetune.predict(folds(), kept_in_parquet([None]), output="out/", keep=["k"])
    assert parquet.read_schema(f"out/{NAMES[0]}").field("k").type == pa.null()
    cells = [None, None, None, 1, 2, 3, 1.5]
    out = finetune.predict(folds(), ROWS[:7].assign(k=pd.Series(cells, dtype=object)), output="a.parquet", keep=["k"])
    assert parquet.read_table(out)["k"].to_pylist() == cells


def test_a_kept_field_may_be_missing_from_the_first_record(folds):
    Path("a.jsonl").write_text('{"id": "a", "text": "clear"}\n{"id": "b", "text": "dull", "k": 5}\n')
    out = finetune.predict(folds(), "a.jsonl", output="all.parquet", keep=["k"])
    assert parquet.read_table(out)["k"].to_pylist()[1] == "5"


def test_kept_columns_that_no_type_holds_are_refused(folds, loads):
    run = folds()
    ROWS.assign(k="a").to_csv("text.csv", index=False)
    loads.clear()
    with pytest.raises(UserError, match=r'"k" holds large_string in text\.csv but int64 in part-0'):
        finetune.predict(run, [*kept_in_parquet([1]), "text.csv"], output="all.parquet", keep=["k"])
    assert not loads
    with pytest.raises(UserError, match=r'"k" holds double in part-1\.parquet, which would change a value'):
        finetune.predict(run, kept_in_parquet([2**60 + 1], [1.5]), output="all.parquet", keep=["k"])


def test_outputs_take_their_inputs_names(folds):
    Path("mixed/a").mkdir(parents=True)
    ROWS.to_json("mixed/a/x.jsonl.gz", orient="records", lines=True)
    ROWS.to_csv("mixed/x.tsv", sep="\t")
    for name in ("_SUCCESS", ".x.csv", "README.md"):
        Path("mixed", name).write_text("no table")
    for _ in range(2):  # The outputs lie among the inputs.
        out = finetune.predict(folds(), "mixed", output=Path("mixed/scores"))
        assert sorted(str(path.relative_to(out)) for path in out.glob("[!.]*")) == ["a", "x.tsv.csv"]
    assert len(pd.read_json(out / "a/x.jsonl", lines=True)) == 24
    joined = pd.read_csv(finetune.predict(folds(), "in/part-[01].parquet", output="all.csv"))
    assert list(joined["id"]) == list(ROWS["id"][:8])
    shutil.copytree("in", "copy")
    for source, output, message in (
        (["in", "copy"], "out/", "would both be scored into"),
        ("in", "in/", "is the folder of the input"),
        ("in/*.csv", "out/", "holds no table"),
        (ROWS, "out/", "in memory is not a file"),
    ):
        with pytest.raises(UserError, match=message):
            finetune.predict(folds(), source, output=output)


def test_a_shard_that_another_process_holds_is_left_until_it_lets_go(folds, monkeypatch):
    order, begin = [], corpus.Shard.begin
    Path("out/.finetune-outputs").mkdir(parents=True)
    held = FileLock(f"out/.finetune-outputs/{NAMES[1]}.lock", thread_local=False)
    held.acquire()

    def noted(shard):
        order.append(shard.source.name)
        if len(order) == 5:
            threading.Timer(0.3, held.release).start()
        begin(shard)

    monkeypatch.setattr(corpus.Shard, "begin", noted)
    finetune.predict(folds(), "in", output="out/")
    assert order == [NAMES[0], *NAMES[2:], NAMES[1]]
    assert_scored(folds())


# Forked workers share one import of torch. Each is killed as it is about to put its second output in place.
KILLED = """
import os, signal, sys
import finetune, finetune.training.fine_tuned
from pathlib import Path
from transformers import AutoTokenizer, BertModel

def work(lives):
    rename, written = Path.replace, []
    def replace(source, target):
        if target.suffix == ".parquet":
            if len(written) == lives:
                os.kill(os.getpid(), signal.SIGKILL)
            written.append(target)
            with open("written.txt", "a") as log:
                print(target.name, file=log)
        return rename(source, target)
    Path.replace = replace
    finetune.predict(sys.argv[1], "in", output="out/")
    os._exit(0)

for lives, expected in ((1, -9), (1, -9), (6, 0)):
    workers = [os.fork() or work(lives) for _ in range(2)]
    codes = [os.waitstatus_to_exitcode(os.waitpid(each, 0)[1]) for each in workers]
    assert codes == [expected] * 2, codes
"""


def test_two_workers_that_are_killed_write_every_shard_once(folds, request):
    settings = {"PYTHONPATH": str(request.config.rootpath), "OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""}
    done = subprocess.run([sys.executable, "-c", KILLED, folds()], env=os.environ | settings, capture_output=True)
    assert done.returncode == 0, done.stderr.decode()
    assert sorted(Path("written.txt").read_text().split()) == NAMES
    assert_scored(folds())


def test_rows_are_estimated_from_the_start_of_a_file(monkeypatch):
    monkeypatch.setattr("finetune.inference.pace._SAMPLE_BYTES", 40_000)
    rows = pd.concat([tiny.table(200)] * 15).sample(frac=1, random_state=0)
    rows.to_csv("rows.csv")
    rows.to_csv("rows.csv.gz")
    rows.to_json("rows.jsonl", orient="records", lines=True)
    rows.to_parquet("rows.parquet")
    for source in (rows, "rows.csv", "rows.csv.gz", "rows.jsonl", "rows.parquet"):
        assert estimated_rows(source) == pytest.approx(3000, rel=0.2)

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

from finetune.config.data import Data
from finetune.errors import UserError
from finetune.tables.copies import fingerprint, text_keys
from finetune.tables.numeric import NotANumber
from finetune.tables.rows import load_rows
from finetune.tables.writers import write_csv
from tests.tables.streaming import stream_rows

ESSAYS = pd.DataFrame({"key": ["p1", "p2 ", "p1"], "text": list("abc"), "y": [1, 2, 3], "age": [9, None, 11]})
PROMPTS = pd.DataFrame({"key": ["p2", "p1", "p3"], "title": ["two", "one", "three"], "level": ["2,5", "1", "3"]})
DATA = Data(text=["text"], targets=["y"])
JOINED = Data(text=["text", "title"], targets=["y"], features=["level"], join=PROMPTS, join_on="key")


def test_rows_are_numbered_across_sources_and_chunks():
    assert load_rows([ESSAYS, ESSAYS], DATA, labels="required")["id"].tolist() == list("012345")
    chunks = stream_rows([ESSAYS, ESSAYS], DATA, chunk_rows=2)
    assert ["".join(chunk["id"]) for chunk in chunks] == ["01", "2", "34", "5"]


def test_labels_and_weights_are_read_only_where_they_are_needed():
    data = replace(DATA, targets=["y", "age"], weight="w")

    def columns(frame, labels):
        return list(load_rows(frame, data, labels=labels).columns)

    assert columns(ESSAYS.assign(w=1), "required") == ["id", "text", "y", "age", "w"]
    assert columns(ESSAYS.drop(columns="age"), "optional") == ["id", "text", "y", "age"]
    assert columns(ESSAYS.assign(y="", age=None), "optional") == ["id", "text"]
    assert columns(ESSAYS.assign(y="?"), "none") == ["id", "text"]


@pytest.mark.parametrize(
    ("weights", "message"), [([1, -1, 1], "position 1: .* is -1"), ([1, 1, None], "is empty"), ([0] * 3, "0 in every")]
)
def test_bad_weights_are_refused(weights, message):
    with pytest.raises(UserError, match=message):
        load_rows(ESSAYS.assign(w=weights), replace(DATA, weight="w"), labels="required")


def test_no_text_is_dropped_from_a_frame_to_predict():
    assert load_rows(pd.DataFrame({"text": ["", None]}), DATA, labels="none")["text"].tolist() == ["", ""]
    assert load_rows(pd.DataFrame({"text": []}), DATA, labels="none").shape == (0, 2)


def test_the_second_table_is_joined_in_row_order_and_a_column_serves_several_roles():
    data = replace(JOINED, text=[], template={"a": "{key} {title} at {level}: {text}"})
    rows = load_rows(ESSAYS, data, labels="required", extra=["key", "title"], numeric=["age"])
    assert rows["title"].tolist() == ["one", "two", "one"]
    assert rows["level"].tolist() == ["1", "2.5", "1"]
    assert rows[data.features].to_numpy(float)[:, 0].tolist() == [1, 2.5, 1]
    np.testing.assert_array_equal(rows["age"], [9, np.nan, 11])


def test_an_input_that_holds_the_joined_columns_needs_no_second_table():
    whole = pd.DataFrame({"text": ["a"], "title": ["new"], "level": [7]})
    rows = load_rows(whole, replace(JOINED, join="gone.csv"), labels="optional")
    assert rows.iloc[0].tolist() == ["0", "a", "new", 7]


def test_keys_join_however_their_accents_are_stored():
    data = replace(JOINED, join=PROMPTS.assign(key=["e\u0301", "p1", "p3"]))
    assert load_rows(ESSAYS.assign(key="é"), data, labels="required")["title"].tolist() == ["two"] * 3


def test_files_join_on_keys_however_they_are_typed(tmp_path):
    (tmp_path / "main.csv").write_text("Essays\n\nText;Key;y\na;2;1\nb;1;2\n")
    data = replace(JOINED, join=PROMPTS.assign(key=[2.0, 1.0, 3.0]))
    assert load_rows(tmp_path / "main.csv", data, labels="required")["title"].tolist() == ["two", "one"]


@pytest.mark.parametrize(
    ("main", "changes", "message"),
    [
        (ESSAYS, {"join": PROMPTS[1:]}, 'position 1: "key" is "p2", which the second table'),
        (ESSAYS, {"join": PROMPTS.assign(key="p1")}, "one row for each key"),
        (ESSAYS, {"join_on": None}, "needs data.join_on"),
        (ESSAYS, {"text": ["txt"]}, 'no column "txt". Did you mean "text"'),
        (ESSAYS, {"text": ["titel"]}, 'no column "titel". Did you mean "title"'),
        (ESSAYS.drop(columns="key"), {}, 'no column "key".*needed to take "title"'),
    ],
)
def test_a_join_that_cannot_work_is_refused(main, changes, message):
    with pytest.raises(UserError, match=message):
        load_rows(main, replace(JOINED, **changes), labels="required")


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"targets": ["fold"]}, "keeps its folds"),
        ({"id": "fold"}, "keeps its folds"),
        ({"text": ["id"]}, "rows are numbered"),
        ({"targets": ["y", "pred_y"]}, 'a column "pred_y"'),
        ({"targets": ["y", "y"]}, "twice"),
        ({"features": ["y"]}, "would see its label"),
        ({"id": "y"}, "both the id and a number"),
    ],
)
def test_names_that_would_collide_are_refused(changes, message):
    with pytest.raises(UserError, match=message):
        load_rows(ESSAYS.assign(fold=0, id=1, pred_y=2), replace(DATA, **changes), labels="required")


def test_names_like_ours_are_fine_where_they_do_not_collide():
    frame = ESSAYS.assign(fold=[0, 1, 0], id=[7, 8, 9], pred_y=[4, 5, 6], Y=0)
    rows = load_rows(frame, replace(DATA, features=["pred_y"]), labels="required", extra=["fold"])
    assert rows.iloc[1].to_dict() == {"id": "1", "text": "b", "pred_y": 5, "y": 2, "fold": "1"}


def test_a_totals_row_is_known_by_its_sum_and_a_real_last_row_is_kept(tmp_path):
    def last_row(line):
        (tmp_path / "a.csv").write_text(f"text,y\na,1\nb,2\nc,3\n{line}\n")
        return load_rows(tmp_path / "a.csv", DATA, labels="required")["y"].iloc[-1]

    assert [last_row(line) for line in ("total,2", ",4", "d,6")] == [2, 4, 6]
    for line in ("Total,6", ",6"):
        with pytest.raises(UserError, match="row 5 looks like a row of totals"):
            last_row(line)


def test_text_keys_tell_where_one_column_ends():
    rows = pd.DataFrame({"a": ["x y", "x", "x y ", "z"], "b": ["z", "y z", "z", "x y"]})
    keys = text_keys(rows, Data(text=["a", "b"]))
    assert keys[0] == keys[2] and len(set(keys)) == 3
    assert (text_keys(rows, Data(text=["b", "a"])) == keys).all()


def test_the_fingerprint_follows_the_content_alone(tmp_path):
    rows = load_rows(ESSAYS, replace(DATA, features=["age"]), labels="required")
    rows.to_parquet(tmp_path / "rows.parquet")
    assert fingerprint(pd.read_parquet(tmp_path / "rows.parquet")) == fingerprint(rows)
    others = [rows[::-1], rows.assign(text=["ab", "", "c"]), rows.assign(y=rows["y"] + 1e-12), rows.fillna(0)]
    assert len({fingerprint(each) for each in [rows, *others]}) == 5


def test_written_ids_are_unchanged_unless_a_spreadsheet_would_run_them(tmp_path):
    plain = ["007", "-5", "1.99E+11", " a,b ", 'say "x"', "+44 20", "@name", "-dQw4_x", "NA", "'quoted", "名"]
    formulas = ["=1+1", '=HYPERLINK("x")', "@SUM(A1)", "-2+cmd|x!A0", "\t=A1"]
    frame = pd.DataFrame({"id": plain + formulas, "=y": np.random.default_rng(0).normal(size=16)})
    write_csv(frame, tmp_path / "out.csv")
    written = pd.read_csv(tmp_path / "out.csv", dtype=str, keep_default_na=False)
    assert list(written.columns) == ["id", "'=y"]
    assert written["id"].tolist() == plain + ["'" + each for each in formulas]
    again = load_rows(tmp_path / "out.csv", Data(id="id", targets=["=y"]), labels="required")
    pd.testing.assert_frame_equal(again, frame, check_exact=True)


def test_row_numbers_are_not_passed_off_as_the_files_own_ids(tmp_path, capsys):
    (file := tmp_path / "test.csv").write_text("ID,text\n7,a\n3,b\n")
    data = Data(text=["text"], targets=["y"])
    load_rows(file, data, labels="optional")
    list(stream_rows(file, data, chunk_rows=1))
    assert capsys.readouterr().out.count("is the row number") == 2
    load_rows(file, Data(id="id", text=["text"]), labels="optional")
    assert not capsys.readouterr().out


def test_classes_and_categories_are_read_as_names():
    import datasets

    def read(source, labels="required"):
        return load_rows(source, replace(DATA, classes=[], features=["age"], categories={"age": []}), labels=labels)

    coded = datasets.Dataset.from_pandas(ESSAYS.assign(y=[1, -1, 0]))
    assert read(coded.cast_column("y", datasets.ClassLabel(names=["bad", "good"])))["y"].tolist() == ["good", "", "bad"]
    assert read(ESSAYS.assign(y=pd.Categorical([" a", None, "None"])))["y"].tolist() == ["a", "", "None"]
    rows = read(ESSAYS.assign(y=["1.0", 1, True]))
    assert (rows["y"].tolist(), rows["age"].tolist()) == (["1", "1", "True"], ["9", "", "11"])
    assert "y" not in read(ESSAYS.assign(y=" "), "optional")
    with pytest.raises(UserError, match='"y" is empty in every row'):
        read(ESSAYS.assign(y=""))
    with pytest.raises(NotANumber, match="task=classes") as error:
        load_rows(ESSAYS.assign(y="good"), DATA, labels="required")
    assert error.value.column == "y"

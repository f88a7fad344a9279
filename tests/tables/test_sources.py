"""Every format, and files as people save them, through `load_rows`."""

import csv
import gzip
import json
import tracemalloc
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from openpyxl import Workbook

from finetune.config.data import Data
from finetune.errors import UserError
from finetune.tables import cells, rows
from finetune.tables import delimited as textfiles
from finetune.tables.rows import load_rows, stream_rows

DATA = Data(id="id", text=["my text"], targets=["score"])
CLEAN = pd.DataFrame(
    {
        "id": ["007", "1.99E+11", "-5", "NA"],
        "my text": ["None", 'She said "no", then; left.\n\nThe end\there', "", "Größe 中文 🙂"],
        "score": [0.1 + 0.2, np.nan, -3.0, 5e5],
    }
)
CSV = CLEAN.to_csv(index=False)
RECORDS = CLEAN.astype(object).where(CLEAN.notna(), None).to_dict("records")
JSONL = "".join(json.dumps(record) + "\n" for record in RECORDS)


@pytest.fixture
def load(tmp_path):
    def load(content, name="train.csv", labels="required", **settings):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return load_rows(tmp_path / name, replace(DATA, **settings), labels=labels)

    return load


def workbook(path, **sheets):
    book = Workbook()
    book.remove(book.active)
    for title, lines in sheets.items():
        sheet = book.create_sheet(title)
        for line in lines:
            sheet.append(line)
    book.save(path)
    return path


SAVED = {
    "plain.csv": CSV,
    "windows.CSV": "\ufeff" + CSV.replace("\n", "\r\n"),
    "old mac.csv": CSV.replace("\n", "\r"),
    "semicolons.csv": CLEAN.to_csv(index=False, sep=";", decimal=","),
    "tabs.csv": CLEAN.to_csv(index=False, sep="\t"),
    "tabs.tsv": CLEAN.to_csv(index=False, sep="\t"),
    "bars.txt": CLEAN.to_csv(index=False, sep="|"),
    "quoted.csv": CLEAN.to_csv(index=False, quoting=csv.QUOTE_ALL),
    "spaced.csv": CLEAN.to_csv(index=False, quoting=csv.QUOTE_ALL).replace('","', '", "'),
    "index.csv": CLEAN.to_csv(),
    "titles.csv": "sep=,\nEssays, spring; draft\n\nColumns,score\n" + CSV,
    "names.csv": CSV.replace("id,my text,score", " ID ,My\u00a0 Text,SCORE "),
    "empty rows.csv": CSV.replace("-5,", ",,\n  \n\n-5,") + ",,\n,,",
    "last separator.csv": CLEAN.assign(**{"": ""}).to_csv(index=False),
    "packed.csv.gz": gzip.compress(CSV.encode()),
    "lines.jsonl": "\ufeff" + JSONL.replace(', "score": null', "") + "\n",
    "list.json": json.dumps(RECORDS, indent=2),
    "columns.parquet": CLEAN.astype({"id": "category"}).to_parquet(row_group_size=3),
}


@pytest.mark.parametrize("name", SAVED)
def test_a_file_as_it_was_saved_gives_the_clean_rows(load, tmp_path, name):
    pd.testing.assert_frame_equal(load(SAVED[name], name), CLEAN, check_exact=True)
    chunks = list(stream_rows(tmp_path / name, DATA, labels="required", chunk_rows=3))
    assert [len(chunk) for chunk in chunks] == [3, 1]
    pd.testing.assert_frame_equal(pd.concat(chunks, ignore_index=True), CLEAN, check_exact=True)


@pytest.mark.parametrize("separator", [",", "\t", ";"])
def test_any_text_survives_a_csv_writer(load, separator):
    random = np.random.default_rng(0)
    for _ in range(60):
        texts = ["x" + "".join(random.choice([*'a ,;\t\n"|\\'], random.integers(6)))[::-1] for _ in range(3)]
        frame = pd.DataFrame({"id": list("abc"), "my text": [text[::-1] for text in texts], "score": 1.0})
        pd.testing.assert_frame_equal(load(frame.to_csv(index=False, sep=separator)), frame)


def test_data_frames_and_data_sets_read_like_files(tmp_path):
    import datasets

    dataset = datasets.Dataset.from_pandas(CLEAN)
    dataset.save_to_disk(tmp_path / "saved")
    for source in (CLEAN, CLEAN.set_index("id"), CLEAN.astype(object), dataset, tmp_path / "saved"):
        pd.testing.assert_frame_equal(load_rows(source, DATA, labels="required"), CLEAN)
    assert load_rows(dataset.select([3, 0]), DATA, labels="required")["id"].tolist() == ["NA", "007"]
    with pytest.raises(UserError, match="Give one of them: train"):
        load_rows(datasets.DatasetDict(train=dataset), DATA, labels="required")


def test_a_hub_name_says_config_and_split(monkeypatch):
    import datasets

    splits = {("owner/name", "small", "dev"): datasets.Dataset.from_pandas(CLEAN)}
    monkeypatch.setattr(datasets, "load_dataset", lambda *names, split: splits[(*names, split)])
    pd.testing.assert_frame_equal(load_rows("hf://owner/name:small:dev", DATA, labels="required"), CLEAN)
    with pytest.raises(UserError, match="hf://name:split"):
        load_rows("hf://owner/name", DATA, labels="required")


def test_typed_cells_become_the_text_that_the_user_sees(load):
    frame = pd.DataFrame({"id": [12.0, 1.5], "my text": [None, 42], "score": [True, False]}).astype({"my text": object})
    assert load_rows(frame, DATA, labels="required").to_numpy().tolist() == [["12", "", 1], ["1.5", "42", 0]]
    lines = '{"id": 1.50, "my text": "a", "score": true}\n{"ID": 12345678901234567890123, "my text": 3, "score": "2"}'
    assert load(lines, "a.jsonl").to_numpy().tolist() == [["1.50", "a", 1], ["12345678901234567890123", "3", 2]]


@pytest.mark.parametrize(
    "texts", [['"  opens', "plain", "also plain"], ['"opens', "plain", 'closes"'], ['"a" b', "c", '"d"']]
)
@pytest.mark.parametrize("header", ["", "id\tscore\tmy text\n"])
def test_quotes_in_an_unquoted_tab_separated_file_swallow_nothing(load, texts, header):
    content = header + "".join(f"r{row}\t{row}\t{text}\n" for row, text in enumerate(texts))
    assert load(content, "a.txt", columns=["id", "score", "my text"])["my text"].tolist() == texts


def test_indented_paragraphs_in_a_quoted_tab_separated_file_are_not_rows(load):
    rows = load('score\tmy text\n1\t"one\n\ttwo"\n2\tthree\n', "a.tsv", id=None)
    assert rows["my text"].tolist() == ["one\n\ttwo", "three"]


def test_a_file_with_no_header_may_lack_the_targets_when_predicted(load):
    settings = {"columns": ["id", "score", "my text"], "labels": "optional"}
    assert load('a,"x; y"\nb,z\n', **settings).to_dict("list") == {"id": ["a", "b"], "my text": ["x; y", "z"]}
    with pytest.raises(UserError, match="3 names, but the first row has 4 cells"):
        load("a,1,x,y\n", **settings)


def test_one_column_keeps_commas_and_empty_texts(load):
    found = load('my text\nwell, yes; no\n""\n\n"a\nb"\nmy text\n', labels="none", id=None)
    assert found["my text"].tolist() == ["well, yes; no", "", "a\nb", "my text"]


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16", "utf-16-le"])
def test_another_encoding_is_read_once_it_is_named(load, encoding):
    content = "id,my text,score\r\n1,Größe,2\r\n".encode(encoding)
    assert load(content, encoding=encoding)["my text"][0] == "Größe"
    with pytest.raises(UserError, match=r"not utf-8 text.*data\.encoding=cp1252"):
        load(content)


def test_a_workbook_is_read_from_the_sheet_and_row_with_the_columns(tmp_path):
    table = [["Essays"], [], [None, "my text", None, "Ratings"], [None, "ID", "My text", "score"], [None, 7, "a", 1.5]]
    table += [[], [None, "008", "b_x000D_\nc", "2,5"], [None, 9.0, None, None]]
    path = workbook(tmp_path / "a.xlsx", notes=[["id", "my text"], [1, "x"]], ratings=table)
    expected = pd.DataFrame({"id": ["7", "008", "9"], "my text": ["a", "b\nc", ""], "score": [1.5, 2.5, np.nan]})
    pd.testing.assert_frame_equal(load_rows(path, DATA, labels="required"), expected)
    with pytest.raises(UserError, match=r'"notes" and "ratings".*a\.xlsx#notes'):
        load_rows(path, DATA, labels="optional")
    assert load_rows(f"{path}#notes", DATA, labels="optional")["my text"].tolist() == ["x"]
    with pytest.raises(UserError, match='Did you mean "notes"'):
        load_rows(f"{path}#note", DATA, labels="optional")


def test_an_id_keeps_the_zeros_that_its_format_shows(tmp_path):
    book = Workbook()
    book.active.append(["id", "my text"])
    book.active.append([7, "a"])
    book.active["A2"].number_format = "000"
    book.save(tmp_path / "a.xlsx")
    assert load_rows(tmp_path / "a.xlsx", DATA, labels="none")["id"].tolist() == ["007"]


@pytest.mark.parametrize(("cell", "message"), [("#DIV/0!", "a spreadsheet error"), ("=C2+1", "never been calculated")])
def test_a_workbook_cell_with_no_value_is_refused(tmp_path, cell, message):
    path = workbook(tmp_path / "a.xlsx", only=[["id", "my text", "score"], [1, "a", 1], [2, "b", cell]])
    with pytest.raises(UserError, match=f'row 3: "score".*{message}'):
        load_rows(path, DATA, labels="required")


HEAD = 'id,my text,score\na,"two\nlines",1\n'
LINE = '{"id": 1, "my text": "a", "score": 1}\n'


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", "", "is empty"),
        ("a.csv", "id,my text,score\n", "no rows"),
        ("a.csv", "Title\nid;my txt;score\n1;a;2\n", 'no column "my text". Did you mean "my txt"'),
        ("a.csv", "1,a,2\n", "data.columns"),
        ("a.csv", "id,my text,score,score\n1,a,2,3\n", 'columns 3 and 4 are both named "score"'),
        ("a.csv", HEAD + "b,one, two,3\n", "row 3: .* has 4 cells"),
        ("a.csv", HEAD + "b,cut sho", "row 3: .* has 2 cells"),
        ("a.csv", HEAD + 'b,"opens,2\nc,d,3\n', "row 3: a cell opens with a quote"),
        ("a.csv", HEAD + "b,x,2\nTotal,,3\n", "row 4 looks like a row of totals"),
        ("a.csv", HEAD + " ,x,2\n", 'row 3: the id "id" is empty'),
        ("a.csv", HEAD + "b,x,2\na,y,3\n", 'row 4: "id" is "a", which is repeated from .*row 2'),
        ("a.csv", "id,my text,score\n1,a,\n", '"score" is empty in every row'),
        ("a.csv", "id,my text,score\n1,,2\n", '"my text" is empty in every row'),
        ("a.csv.gz", gzip.compress(CSV.encode(), mtime=0)[:-20], "cut short"),
        ("a.jsonl", LINE + '\n{"id": 2,', "line 3: not valid JSON"),
        ("a.jsonl", LINE + "5\n", "line 2: each record must be an object"),
        ("a.jsonl", LINE + '{"id": 2, "text": "b"}', 'line 2 has no column "my text"'),
        ("a.jsonl", LINE.replace("score", "scores"), 'no column "score". Did you mean "scores"'),
        ("a.jsonl", LINE.replace('"a"', '["a"]'), 'line 1: "my text" holds a list'),
        ("a.jsonl", LINE.replace('"a"', '"\\ud83d"'), 'line 1: "my text" holds a broken character'),
        ("a.parquet", CSV, "not a Parquet file"),
        ("a.xlsx", CSV, "not a workbook"),
        ("a.xls", CSV, r"\.xls files are not read"),
    ],
    ids=lambda value: value[:30] if isinstance(value, str) else "bytes",
)
def test_a_bad_file_is_refused_with_its_place_and_cause(load, name, content, message):
    with pytest.raises(UserError, match=f"{name}.*{message}"):
        load(content, name)


def test_a_file_to_predict_needs_some_text(load):
    with pytest.raises(UserError, match='"my text" is empty in every row'):
        load("id,my text\n1,\n2, \n", labels="none")


def test_a_source_that_is_no_file_is_refused(tmp_path):
    (tmp_path / "train.csv").touch()
    sources = {'Did you mean "train.csv"': tmp_path / "trian.csv", "is a folder": tmp_path, "of type int": 5}
    for message, source in sources.items():
        with pytest.raises(UserError, match=message):
            load_rows(source, DATA, labels="required")


def test_a_long_text_is_read_and_one_past_the_limit_is_refused(load, monkeypatch):
    assert len(load(HEAD + f"b,{'x' * 3_000_000},2\n")["my text"][1]) == 3_000_000
    huge = CLEAN.assign(**{"my text": ["a", "x" * (cells.MOST_CHARACTERS + 1), "b", "c"]})
    with pytest.raises(UserError, match=r"position 1: .*10,000,000 characters"):
        load_rows(huge, DATA, labels="none")
    with pytest.raises(UserError, match=r"row 3: .*10,000,000 characters"):
        load(HEAD + f"b,{huge['my text'][1]},2\n")
    monkeypatch.setattr(textfiles, "LONGEST_LINE", 20)
    with pytest.raises(UserError, match="has a line that is over the limit"):
        load(LINE, "a.jsonl")


def test_too_many_rows_are_refused_but_stream(monkeypatch):
    monkeypatch.setattr(rows, "MOST_ROWS", 7)
    with pytest.raises(UserError, match="limit of 7 rows"):
        load_rows([CLEAN, CLEAN], DATA, labels="none")
    assert sum(map(len, stream_rows([CLEAN, CLEAN], DATA, labels="none"))) == 8


@pytest.mark.parametrize("name", ["a.csv", "a.jsonl", "a.parquet"])
def test_streaming_takes_no_more_memory_for_more_rows(tmp_path, name):
    import pyarrow as pa

    def peak(count):
        random = np.random.default_rng(0)
        frame = pd.DataFrame({"id": range(count), "my text": [random.bytes(500).hex() for _ in range(count)]})
        write = {"a.csv": frame.to_csv, "a.parquet": lambda path: frame.to_parquet(path, use_dictionary=False)}
        write.get(name, lambda path: frame.to_json(path, orient="records", lines=True))(tmp_path / name)
        before = pa.total_allocated_bytes()
        tracemalloc.start()
        chunks = stream_rows(tmp_path / name, DATA, labels="none", chunk_rows=500)
        most = max(pa.total_allocated_bytes() - before for _ in chunks) + tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return most

    assert peak(16_000) < 1.2 * peak(4000)

"""Every format, and files as people save them, through `load_rows`."""

import bz2
import csv
import gzip
import io
import json
import lzma
import tracemalloc
import zipfile
from dataclasses import replace

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from openpyxl import Workbook

from finetune.config.data import Data
from finetune.errors import UserError
from finetune.tables import cells, rows, textfile
from finetune.tables.rows import load_rows
from tests.tables.streaming import stream_rows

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


def zipped(files):
    with zipfile.ZipFile(content := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        for name, file in files.items():
            archive.writestr(zipfile.ZipInfo(name), file)
    return content.getvalue()


SAVED = {
    "plain.csv": CSV,
    "windows.CSV": "\ufeff" + CLEAN.to_csv(index=False, lineterminator="\r\n"),
    "old mac.csv": CLEAN.to_csv(index=False, lineterminator="\r", quoting=csv.QUOTE_NONNUMERIC),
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
    "packed.csv.bz2": bz2.compress(CSV.encode()),
    "packed.csv.xz": lzma.compress(CSV.encode()),
    "packed.csv.zst": pa.compress(CSV.encode(), "zstd", asbytes=True),
    "packed.jsonl.zst": pa.compress(JSONL.encode(), "zstd", asbytes=True),
    "from a mac.zip": zipped({"data/": "", "data/a.csv": CSV, "__MACOSX/data/._a.csv": "x"}),
    "parquet.zip": zipped({"a.parquet": CLEAN.to_parquet()}),
    "lines.jsonl": "\ufeff" + JSONL.replace(', "score": null', "") + "\n",
    "list.json": json.dumps(RECORDS, indent=2),
    "columns.parquet": CLEAN.astype({"id": "category"}).to_parquet(row_group_size=3),
}


@pytest.mark.parametrize("name", SAVED)
def test_a_file_as_it_was_saved_gives_the_clean_rows(load, tmp_path, name):
    pd.testing.assert_frame_equal(load(SAVED[name], name), CLEAN, check_exact=True)
    chunks = list(stream_rows(tmp_path / name, DATA, labelled=True, chunk_rows=3))
    assert [len(chunk) for chunk in chunks] == [3, 1]
    pd.testing.assert_frame_equal(pd.concat(chunks, ignore_index=True), CLEAN, check_exact=True)


@pytest.mark.parametrize("separator", [",", "\t", ";"])
def test_any_text_survives_a_csv_writer(load, separator):
    random = np.random.default_rng(0)
    for _ in range(60):
        texts = ["x" + "".join(random.choice([*'a ,;\t\n"|\\', "\r\n"], random.integers(6)))[::-1] for _ in range(3)]
        frame = pd.DataFrame({"id": list("abc"), "my text": [text[::-1] for text in texts], "score": 1.0})
        pd.testing.assert_frame_equal(load(frame.to_csv(index=False, sep=separator, lineterminator="\r\n")), frame)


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
    splits["name", "train[:10%]+dev[1:3]"] = splits["owner/name", "small", "dev"]
    pd.testing.assert_frame_equal(load_rows("hf://name:train[:10%]+dev[1:3]", DATA, labels="required"), CLEAN)
    with pytest.raises(UserError, match="hf://name:split"):
        load_rows("hf://owner/name", DATA, labels="required")


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("name/a.csv", ("name", "a.csv", None)),
        ("owner/name/data/a.csv", ("owner/name", "data/a.csv", None)),
        ("owner/name@v2/a.csv", ("owner/name", "a.csv", "v2")),
        ("owner/name@refs/pr/3/a.csv", ("owner/name", "a.csv", "refs/pr/3")),
    ],
)
def test_a_file_on_the_hub_is_read_like_any_other(monkeypatch, tmp_path, source, expected):
    import huggingface_hub

    def download(name, file, *, repo_type, revision):
        if (repo_type, name, file, revision) != ("dataset", *expected):
            raise huggingface_hub.errors.LocalEntryNotFoundError("No such file.")
        (tmp_path / "a.csv").write_text(SAVED["semicolons.csv"])
        return str(tmp_path / "a.csv")

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    pd.testing.assert_frame_equal(load_rows(f"hf://datasets/{source}", DATA, labels="required"), CLEAN)
    with pytest.raises(UserError, match=r"other\.csv cannot be loaded: No such file"):
        load_rows("hf://datasets/owner/name/other.csv", DATA, labels="required")


def test_typed_cells_become_the_text_that_the_user_sees(load):
    frame = pd.DataFrame({"id": [12.0, 1.5], "my text": [None, 42], "score": [True, False]}).astype({"my text": object})
    assert load_rows(frame, DATA, labels="required").to_numpy().tolist() == [["12", "", 1], ["1.5", "42", 0]]
    lines = '{"id": 1.50, "my text": "a", "score": true}\n{"ID": 12345678901234567890123, "my text": 3, "score": "2"}'
    assert load(lines, "a.jsonl").to_numpy().tolist() == [["1.50", "a", 1], ["12345678901234567890123", "3", 2]]


@pytest.mark.parametrize(
    "texts", [['"  opens', "plain", "also plain"], ['"opens', '"too', 'closes"'], ['"a" b', "c", '"d"']]
)
@pytest.mark.parametrize("header", ["", "id\tscore\tmy text\n"])
def test_quotes_in_an_unquoted_tab_separated_file_swallow_nothing(load, texts, header):
    content = header + "".join(f"r{row}\t{row}\t{text}\n" for row, text in enumerate(texts))
    assert load(content, "a.txt", columns=["id", "score", "my text"])["my text"].tolist() == texts


def test_a_file_that_reads_both_ways_is_refused_until_quoting_is_set(load):
    texts = ['"Well, he began.', "Nobody rated this.", "Fine.", 'So he ended."']
    content = "score\tmy text\n1\t{}\n\t{}\n3\t{}\n4\t{}\n".format(*texts)
    assert load(content.replace('ended."', "ended."), "a.tsv", id=None)["my text"][0] == texts[0]
    with pytest.raises(UserError, match=r"a\.tsv, row 2: .*two ways.*data\.quoting=off"):
        load(content, "a.tsv", id=None)
    assert load(content, "a.tsv", id=None, quoting="off")["my text"].tolist() == texts
    indented = 'score\tmy text\n1\t"one\n\ttwo"\n2\tthree\n'
    assert load(indented, "a.tsv", id=None, quoting="on")["my text"].tolist() == ["one\n\ttwo", "three"]
    with pytest.raises(UserError, match=r"a\.txt, row 2: .*two ways"):
        load("\n".join(["my text", *texts]), "a.txt", labels="none", id=None)


def test_line_ends_inside_a_cell_are_kept_so_that_ids_and_offsets_hold(load):
    content = 'id,my text,score\r\n"a\rb","one\r\ntwo",1\r\n"c\r\n",x,2\r\n'
    assert load(content).to_numpy().tolist() == [["a\rb", "one\r\ntwo", 1], ["c\r\n", "x", 2]]
    assert load(content, normalize=False)["my text"][0] == "one\ntwo"


@pytest.mark.parametrize(
    ("content", "settings", "texts"),
    [
        ('my text\na\n" "\n \nb\n', {}, ["a", " ", " ", "b"]),
        ("my text,note\na,\n ,\n,\nb,\n", {}, ["a", " ", "b"]),
        (",my text\nr1,a\nr2,b\nr3,My Text\nr4,c\n", {}, ["a", "b", "My Text", "c"]),
        (",my text\nr1,my text\nr2,b\n", {}, ["my text", "b"]),
        ("my text,\na,r1\nMy text,r2\nb,r3\n", {}, ["a", "My text", "b"]),
        ("my text\na\nwell, my text\nb\n", {}, ["a", "well, my text", "b"]),
        ("r1,a\nr2,My text\nr3,b\n", {"columns": ["key", "my text"]}, ["a", "My text", "b"]),
        ("My text,\nSpring 2020,\n\nmy text,note\na,x\n", {}, ["a"]),
        ('my text\n"Great" movie\n"Opens\n"a\nb"\n"End', {}, ['"Great" movie', '"Opens', "a\nb", '"End']),
    ],
)
def test_every_record_gives_one_row(load, content, settings, texts):
    assert load(content, labels="none", id=None, **settings)["my text"].tolist() == texts


def test_a_text_of_spaces_in_a_workbook_is_a_row(tmp_path):
    path = workbook(tmp_path / "a.xlsx", only=[["my text"], ["a"], [" "], [], ["b"]])
    assert load_rows(path, replace(DATA, id=None), labels="none")["my text"].tolist() == ["a", " ", "b"]


@pytest.mark.parametrize("labels", ["required", "none"])
@pytest.mark.parametrize("header", ["", "id\tscore\tmy text\tnote\n"])
def test_rows_may_leave_off_their_last_fields_when_the_columns_are_named(load, labels, header):
    content, names = header + "a\t1\tx, y, z, w\nb\t2\tv\tsure\nc\t3\tu\n", ["id", "score", "my text", "note"]
    assert load(content, "a.txt", labels, columns=names)["my text"].tolist() == ["x, y, z, w", "v", "u"]
    with pytest.raises(UserError, match="has 2 cells"):
        load(content + "d\t4\n", "a.txt", labels, columns=names)


def test_a_dot_names_a_field_inside_an_object(load):
    import datasets

    records = [{"a.b": "x", "labels": {"label": 1.5, "more": {"n": 2}}}, {"a.b": "y", "labels": None}]
    data = Data(text=["a.b"], targets=["labels.label", "labels.more.n"])
    expected = pd.DataFrame(
        {"id": ["0", "1"], "a.b": ["x", "y"], "labels.label": [1.5, None], "labels.more.n": [2, None]}
    )
    frame, dataset = pd.DataFrame(records), datasets.Dataset.from_list(records)
    found = [load_rows(each, data, labels="required") for each in (frame, dataset, dataset.to_iterable_dataset())]
    for name, content in {"a.json": json.dumps(records), "a.parquet": frame.to_parquet()}.items():
        found.append(load(content, name, id=None, text=data.text, targets=data.targets))
    for each in found:
        pd.testing.assert_frame_equal(each, expected)


def test_classes_that_are_named_by_numbers_are_those_numbers(tmp_path):
    import datasets

    def scores(source, **settings):
        return load_rows(source, Data(text=["text"], targets=["y"], **settings), labels="required")["y"].tolist()

    names = ["1", "10", "2", "5"]
    coded = datasets.Dataset.from_dict({"text": list("abcde"), "y": [0, 2, 3, 1, -1]})
    dataset = coded.cast_column("y", datasets.ClassLabel(names=names))
    dataset.to_parquet(tmp_path / "a.parquet")
    frame = coded.to_pandas().assign(y=pd.Categorical.from_codes(list(coded["y"]), names))
    for source in (dataset, tmp_path / "a.parquet", frame):
        np.testing.assert_array_equal(scores(source), [1, 2, 5, 10, np.nan])
    assert scores(coded.cast_column("y", datasets.ClassLabel(names=["1", "b", "c", "d"]))) == [0, 2, 3, 1, -1]
    assert scores(dataset, rules=1) == [0, 2, 3, 1, -1]


def test_a_file_in_a_zip_is_named_after_a_hash(tmp_path):
    (tmp_path / "a.zip").write_bytes(zipped({"data/train.csv": CSV, "test.csv": "x"}))
    pd.testing.assert_frame_equal(load_rows(f"{tmp_path}/a.zip#data/train.csv", DATA, labels="required"), CLEAN)
    with pytest.raises(UserError, match=r'Did you mean "test\.csv"'):
        load_rows(f"{tmp_path}/a.zip#tests.csv", DATA, labels="required")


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
    expected = pd.DataFrame({"id": ["7", "008", "9"], "my text": ["a", "b\r\nc", ""], "score": [1.5, 2.5, np.nan]})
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
        ("a.csv.zst", SAVED["packed.csv.zst"][:-20], "Truncated"),
        ("a.zip", SAVED["parquet.zip"][:-20], "cut short"),
        ("a.zip", zipped({"a.csv": CSV, "b.csv": CSV}), "several files.*a.zip#a.csv"),
        ("a.parquet", CSV, "not a Parquet file"),
        ("a.xlsx", CSV, "not a workbook"),
        ("a.xls", CSV, r"\.xls files are not read"),
    ],
    ids=lambda value: value[:30] if isinstance(value, str) else "bytes",
)
def test_a_bad_file_is_refused_with_its_place_and_cause(load, name, content, message):
    with pytest.raises(UserError, match=f"{name}.*{message}"):
        load(content, name)


@pytest.mark.parametrize("labels", ["optional", "none"])
@pytest.mark.parametrize(
    ("name", "content", "texts"),
    [
        ("a.csv", "id,my text\n1,\n2, \n", ["", " "]),
        ("a.jsonl", '{"id": 1}\n{"id": 2, "my text": "a"}\n{"id": 3, "my text": null}', ["", "a", ""]),
        ("a.jsonl", '{"id": 1, "my text": "cut \\ud83d"}', ["cut \ufffd"]),
        ("a.csv", b"id,my text\n1,cut \xf0\x9f\x99\n2,\xed\xa0\xbd too", ["cut \ufffd", "\ufffd too"]),
    ],
)
def test_nothing_in_a_test_sets_texts_stops_it_being_read(load, labels, name, content, texts):
    assert load(content, name, labels)["my text"].tolist() == texts


def test_a_text_that_no_record_has_is_a_wrong_name(load):
    with pytest.raises(UserError, match=r'no column "my text". Did you mean "my txt"'):
        load('{"id": 1, "my txt": "a"}', "a.jsonl", "none")


def test_half_an_emoji_in_a_frame_is_replaced():
    frame = pd.DataFrame({"id": ["a", "b"], "my text": pd.Series(["\ud83d!", "\ud83d\ude42"], dtype=object)})
    assert load_rows(frame, DATA, labels="none")["my text"].tolist() == ["\ufffd!", "🙂"]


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
    monkeypatch.setattr(textfile, "LONGEST_LINE", 20)
    with pytest.raises(UserError, match="has a line that is over the limit"):
        load(LINE, "a.jsonl")


def test_too_many_rows_are_refused_but_stream(monkeypatch):
    monkeypatch.setattr(rows, "MOST_ROWS", 7)
    with pytest.raises(UserError, match="limit of 7 rows"):
        load_rows([CLEAN, CLEAN], DATA, labels="none")
    assert sum(map(len, stream_rows([CLEAN, CLEAN], DATA))) == 8


@pytest.mark.parametrize("name", ["a.csv", "a.jsonl", "a.parquet"])
def test_streaming_takes_no_more_memory_for_more_rows(tmp_path, name):
    def peak(count):
        random = np.random.default_rng(0)
        frame = pd.DataFrame({"id": range(count), "my text": [random.bytes(500).hex() for _ in range(count)]})
        write = {"a.csv": frame.to_csv, "a.parquet": lambda path: frame.to_parquet(path, use_dictionary=False)}
        write.get(name, lambda path: frame.to_json(path, orient="records", lines=True))(tmp_path / name)
        before = pa.total_allocated_bytes()
        tracemalloc.start()
        chunks = stream_rows(tmp_path / name, DATA, chunk_rows=500)
        most = max(pa.total_allocated_bytes() - before for _ in chunks) + tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return most

    assert peak(16_000) < 1.2 * peak(4000)


def test_a_wrong_name_in_a_workbook_points_to_other_sheets_and_a_second_header(tmp_path):
    with pd.ExcelWriter(file := tmp_path / "a.xlsx") as book:
        pd.DataFrame({"text": ["", "a", "b"], "Clarity": ["mean", 1, 2]}).to_excel(book, sheet_name="Ratings")
        pd.DataFrame({"note": ["a"]}).to_excel(book, sheet_name="About")
    for target, message in {"score": 'other sheets, "About"', "Clarity": 'name the column "mean" instead'}.items():
        with pytest.raises(UserError, match=message):
            load_rows(file, Data(text=["text"], targets=[target]), labels="required")

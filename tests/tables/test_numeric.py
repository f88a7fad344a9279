import numpy as np
import pandas as pd
import pytest

from finetune.config.data import Data
from finetune.errors import UserError
from finetune.tables.rows import load_rows
from tests.tables.streaming import stream_rows


def read(chunk_rows=100, **columns):
    frame = pd.DataFrame(columns).assign(text="x")
    chunks = stream_rows(frame, Data(text=["text"], targets=list(columns)), labelled=True, chunk_rows=chunk_rows)
    return pd.concat(chunks)["y"].tolist()


@pytest.mark.parametrize(
    ("cells", "values"),
    [
        (["1", " -2.50 ", "+.5", "3.", "1E3", "1.234"], [1, -2.5, 0.5, 3, 1000, 1.234]),
        (["TRUE", "false", "", "NA", "n/a", "NaN"], [1, 0, np.nan, np.nan, np.nan, np.nan]),
        (["1,5", "-0,125", "1,234", "2,5E-1", "7"], [1.5, -0.125, 1.234, 0.25, 7]),
        (["12,000", "1,234.5", "1,234,567", "7.25"], [12000, 1234.5, 1234567, 7.25]),
        (["12.000", "1.234,5", "1.234.567", "7,25"], [12000, 1234.5, 1234567, 7.25]),
        (["12\u00a0000", "1 234,5", "1'234.5"], [12000, 1234.5, 1234.5]),
        (["−３．５"], [-3.5]),
    ],
)
def test_numbers_as_people_write_them(cells, values):
    np.testing.assert_array_equal(read(y=cells), values)


def test_floats_are_read_exactly():
    random = np.random.default_rng(0)
    values = (random.normal(size=500) * 10.0 ** random.integers(-30, 30, 500)).tolist()
    assert read(y=[repr(value) for value in values]) == values
    assert read(y=[repr(value).replace(".", ",") for value in values]) == values


@pytest.mark.parametrize("chunk_rows", [1, 100])
@pytest.mark.parametrize(
    "columns",
    [
        {"y": ["7", "1,234"]},
        {"y": ["2.5", "1,234"]},
        {"y": ["7", "1.234", "2,5"]},
        {"y": ["7", "1.234", "9"], "other": ["1", "2", "2,5"]},
    ],
)
def test_a_mark_that_could_be_either_is_refused(columns, chunk_rows):
    with pytest.raises(UserError, match=r'position 1: "y" is "1.234", which could be 1234 or 1\.234'):
        read(chunk_rows, **columns)


@pytest.mark.parametrize(
    ("separator", "cells", "values"),
    [
        (";", ["950", "1.200", "12.500"], None),
        (",", ["950", "1.234", "12.567"], None),
        ("\t", ["7", "1.200"], None),
        (";", ["1.200", "12.500"], None),
        (";", ["950", "1.2000", "12.500"], [950, 1.2, 12.5]),
        (",", ["5.000", "3.800"], [5, 3.8]),
        (",", ["3", "3.333", "2.667"], [3, 3.333, 2.667]),
    ],
)
def test_a_point_that_may_mark_thousands_is_refused(tmp_path, separator, cells, values):
    (file := tmp_path / "a.csv").write_text("".join(f"text{separator}{cell}\n" for cell in ["price", *cells]))
    data = Data(text=["text"], targets=["price"])
    if values:
        assert load_rows(file, data, labels="required")["price"].tolist() == values
    else:
        with pytest.raises(UserError, match=r'row \d: "price" is "1.2\d\d", which could be 12\d\d or'):
            load_rows(file, data, labels="required")


def test_a_stream_stops_when_later_rows_show_that_points_marked_thousands():
    with pytest.raises(UserError, match="could be 1234"):
        read(1, y=["1.234", "1.234.567"])


@pytest.mark.parametrize(
    "cell", ["n/a?", "1_000", "0x10", "85%", "1,2,3", "1.234.5", "1 2", ".", "-", "3/4", "10²", "e5"]
)
def test_what_is_not_a_number_is_refused(cell):
    with pytest.raises(UserError, match=r'position 1: "y" is ".*", not a number\. Correct it, or leave the cell empty'):
        read(y=["1", cell])


@pytest.mark.parametrize("cell", ["inf", "-Infinity", "1e999", np.inf, "#N/A", "#VALUE!", "#NAME?"])
def test_infinity_and_spreadsheet_errors_are_refused(cell):
    with pytest.raises(UserError, match=r"position 1: .*(not a finite number|a spreadsheet error)"):
        read(y=[1.0, cell])

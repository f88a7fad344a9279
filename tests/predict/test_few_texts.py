import numpy as np
import pandas as pd
import pytest

from finetune.config.data import Data
from finetune.data.rows import load_rows
from finetune.predict.few_texts import FewTexts
from finetune.runs.results import prediction_frame

DATA = Data(text=["essay"], targets=["a", "b"])


@pytest.mark.parametrize("texts", [[], ["one"], [" é\r\n", "", "NA", "'=1+1"]])
def test_it_builds_what_the_general_path_does(texts):
    few, predictions = FewTexts("essay", DATA.targets), np.arange(2.0 * len(texts)).reshape(-1, 2)
    rows = load_rows(pd.DataFrame({"essay": texts}), DATA, labels="none")
    pd.testing.assert_frame_equal(few.rows(texts), rows)
    pd.testing.assert_frame_equal(few.result(predictions), prediction_frame(rows, predictions, DATA))


@pytest.mark.parametrize("texts", [[None], [3], ["\ud83d"], ["x" * 10_000_001], ["x"] * 65])
def test_anything_unusual_is_left_to_the_table_reader(texts):
    assert FewTexts("essay", DATA.targets).rows(texts) is None


def test_changing_one_result_leaves_the_next_alone():
    few = FewTexts("essay", DATA.targets)
    first = few.result(np.ones((1, 2)))
    expected = first.copy(deep=True)
    first.loc[0, "id"], first.index.name, first.columns.name = "mine", "row", "column"
    first.insert(0, "more", 1)
    pd.testing.assert_frame_equal(few.result(np.ones((1, 2))), expected)

from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import finetune
from finetune import cli
from finetune.errors import UserError
from finetune.inference import stages
from finetune.inference.sentences import sentences_of
from finetune.model.regressor import Regressor
from tests import tiny


@pytest.mark.parametrize(
    "marked",
    [
        "[One.] [Two!]  [“Three?”]\n[Four]",
        " \n[No stop]\r\n\r\n[Next.] ",
        "[Mr. Li likes P.E. a lot, e.g. Tennis.] [I like P.E.] [It is 3.5 km.] [so is this.]",
        "[1. Read it.]\n[2. Count to 12.] [Stop.]",
        "[Mr.  Li read J. K. Rowling, z. B. Band eins.] [So did I.] [Plan B.] [Yes.]",
        "[好。][很好！]",
        " \n ",
    ],
)
def test_sentences_are_found(marked):
    text = marked.replace("[", "").replace("]", "")
    assert [text[start:end] for start, end in sentences_of(text)] == [
        each.partition("]")[0] for each in marked.split("[")[1:]
    ]


def test_an_effect_is_the_score_with_the_sentence_minus_the_score_without(folds):
    run, text = finetune.load(folds()), "clear story. vague idea.\n\nvivid essay. dull word"
    found = run.explain([text, "", "clear"])
    assert list(found) == ["id", "sentence", "start", "end", "score"] and found["id"].tolist() == [*"00002"]
    assert found["sentence"][:4].tolist() == [text[start:end] for start, end in found[["start", "end"]][:4].to_numpy()]
    without = [
        "vague idea.\n\nvivid essay. dull word",
        "clear story.\n\nvivid essay. dull word",
        "clear story. vague idea.\n\ndull word",
        "clear story. vague idea.\n\nvivid essay.",
        "",
    ]
    expected = run.predict([text] * 4 + ["clear"])["score"] - run.predict(without)["score"]
    assert abs(expected).min() > 1e-4
    np.testing.assert_allclose(found["score"], expected, atol=1e-5)


def test_a_short_text_is_explained_by_its_words(folds, tmp_path, capsys):
    run = finetune.load(folds())
    found = run.explain(["a clear\nessay."], unit="word")
    scores = run.predict(["a clear\nessay.", "clear\nessay.", "a\nessay.", "a clear"])["score"]
    assert found["word"].tolist() == ["a", "clear", "essay."]
    np.testing.assert_allclose(found["score"], scores[0] - scores[1:], atol=1e-5)
    page = finetune.explain(run, pd.DataFrame({"text": ["a clear essay."]}), output=tmp_path / "a.html")
    assert "unit=word" in page.read_text() and "unit=word" in capsys.readouterr().out


@pytest.mark.parametrize("suffix", ["csv", "jsonl", "parquet"])
def test_the_command_gives_the_same_table_in_any_parts(folds, tmp_path, monkeypatch, suffix):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(stages.PART_CHARACTERS, "cpu", 300)
    rows = tiny.table(9, seed=3).rename(columns={"text": "body"})
    rows.loc[[0, 4], "body"] = "", "=SUM(A1). clear"
    rows.to_csv("new.csv", index=False)
    assert (
        cli.main(["explain", f"run={folds()}", "input=new.csv", "text=body", "keep=topic", f"output=a.{suffix}"]) == 0
    )
    read = {
        "csv": pd.read_csv,
        "jsonl": lambda name: pd.read_json(name, lines=True, dtype=False),
        "parquet": pd.read_parquet,
    }
    expected = finetune.load(folds()).explain(rows, text="body", keep="topic")
    if suffix == "csv":
        expected["sentence"] = expected["sentence"].replace("=SUM(A1).", "'=SUM(A1).")
    pd.testing.assert_frame_equal(read[suffix](f"a.{suffix}"), expected, check_dtype=False, atol=1e-5)


def test_sentences_that_the_model_does_not_read_have_no_effect_and_no_cost(trained, monkeypatch):
    run, seen, predict = finetune.load(trained("cv.folds=0", "train.max_length=12").path), [], Regressor.predict
    monkeypatch.setattr(Regressor, "predict", lambda self, batch: seen.extend(batch.rows) or predict(self, batch))
    found = run.explain([" ".join(f"{word} essay." for word in (tiny.GOOD + tiny.BAD) * 5)])["score"]
    assert found[:3].all() and not found[4:].any() and len(found) > 30 and len(seen) <= 5


def test_rows_that_are_cut_alike_keep_their_own_features(trained):
    run = finetune.load(trained("cv.folds=0", "train.max_length=8", targets="score", features="size").path)
    found = run.predict(pd.DataFrame({"text": "clear essay " * 20, "size": [1e3, 1e3, 9e4, np.nan]}))["score"]
    assert found[0] == found[1] and found[1:].nunique() == 3


def test_spans_move_with_their_text_and_several_columns_are_told_apart(backbone, tmp_path):
    rows = tiny.table(20).assign(text=lambda rows: "dull idea. vivid essay. " + rows["text"], start=11, word="vivid")
    spans = {
        "embed.spans": {"word": {"start": "start", "text": "word", "within": "text"}},
        "model.backbone": backbone(),
    }
    run = finetune.probe(rows, ["topic", "text"], "score", id="id", out=tmp_path / "run", **spans)
    new = pd.DataFrame({"topic": ["one"], "text": "dull idea. vivid essay. clear", "start": 11, "word": "vivid"})
    found = run.explain(new)
    assert found["column"].tolist() == ["topic", "text", "text", "text"] and found["score"].isna().tolist() == [
        0,
        0,
        1,
        0,
    ]
    without = run.predict(new.assign(text="vivid essay. clear", start=0))["score"]
    assert found["score"][1] == pytest.approx((run.predict(new)["score"] - without)[0], abs=1e-5)
    assert list(run.explain(new, only="text")) == ["id", "sentence", "start", "end", "score"]


@pytest.mark.parametrize(
    ("texts", "settings", "message"),
    [
        (["a", "be. " * 1001], {}, 'id "1" has 1,001 sentences'),
        (["b" * 100_001], {}, "100,001 characters"),
        (["a"] * 1001, {"output": "a.html"}, "up to 1,000 rows"),
        (["a"], {"only": "txt"}, 'Did you mean "text"'),
        (["a"], {"output": "a.xlsx"}, "End its name with .html"),
        (["a"], {"output": "new.csv"}, "would overwrite the table"),
    ],
)
def test_what_cannot_be_explained_is_refused_before_a_model_loads(
    folds, tmp_path, monkeypatch, loads, texts, settings, message
):
    run = folds()
    monkeypatch.chdir(tmp_path)
    loads.clear()
    pd.DataFrame({"text": texts}).to_csv("new.csv")
    with pytest.raises(UserError, match=message):
        finetune.explain(run, "new.csv", **{"output": "a.csv"} | settings)
    assert not loads and [each.name for each in Path().iterdir()] == ["new.csv"]

"""Pooled states against stock transformers, one text at a time."""

import numpy as np
import pandas as pd
import pytest
import torch
from transformers import AutoModel, AutoTokenizer

from finetune.config.data import Data
from finetune.config.probes import Embed, Span
from finetune.errors import UserError
from finetune.probes.embedder import Embedder
from finetune.runtime.device import Compute
from tests import tiny

POOLINGS = {"mean": lambda x: x.mean(0), "max": lambda x: x.max(0), "cls": lambda x: x[0], "last": lambda x: x[-1]}
SPAN = {"it": Span(start="at", end="to")}


def embed(folder, rows, data=None, **settings):
    embedder = Embedder(folder, data or Data(text=["text"]), Embed(**settings), "auto")
    return np.stack(embedder.embed(embedder.batcher(rows)), axis=2)


def stock_states(folder, *texts):
    """[layers, tokens, width]"""
    inputs = AutoTokenizer.from_pretrained(folder)(*texts, return_tensors="pt")
    with torch.no_grad():
        return torch.cat(AutoModel.from_pretrained(folder)(**inputs, output_hidden_states=True).hidden_states).numpy()


@pytest.mark.parametrize("family", ["bert", "deberta-v3", "llama", "mpnet"])
def test_every_layer_and_pooling_matches_transformers(backbone, family):
    rows, names = tiny.table(3, longest=20), [name for name in POOLINGS if (name, family) != ("cls", "llama")]
    for text, found in zip(rows["text"], embed(backbone(family), rows, pooling=names), strict=True):
        expected = [POOLINGS[name](layer) for layer in stock_states(backbone(family), text) for name in names]
        np.testing.assert_allclose(found[0], expected, atol=1e-4)


def test_spans_pool_the_tokens_that_they_touch_in_their_own_column(backbone):
    # [CLS] the story [SEP] a x ##y ##z vivid word [SEP]
    rows = pd.DataFrame({"id": ["0", "1"], "title": "the story", "text": "a xyz vivid word", "word": "xyz"})
    rows = rows.assign(word_at=2, at=[3, 0], to=[8, 16])
    spans = {"word": Span("word_at", text="word", within="text"), "it": Span("at", "to", within="text")}
    found = embed(backbone(), rows, Data(text=["title", "text"]), spans=spans, layers=[2])[:, :, 0]
    states = stock_states(backbone(), "the story", "a xyz vivid word")[2]
    word = states[5:8].mean(0)
    np.testing.assert_allclose(found, [[word, states[6:9].mean(0)], [word, states[4:10].mean(0)]], atol=1e-4)


def test_offsets_count_in_the_text_as_written(backbone):
    rows = pd.DataFrame({"id": ["0"], "text": "  the\n\n\nstory vivid word", "at": 14, "to": 19})
    found = embed(backbone(), rows, Data(text=["text"], replace=[[r"\n+", " | | "]]), spans=SPAN, layers=[-1])
    np.testing.assert_allclose(found[0, 0, 0], stock_states(backbone(), "the | | story vivid word")[-1, 5], atol=1e-4)


def test_a_span_past_the_position_limit_comes_from_its_window(backbone):
    text = "the " * 100 + "zebra"
    rows = pd.DataFrame({"id": ["0", "1"], "text": [text, "a word"], "at": [400, 2], "to": [405, 6]})
    found = embed(backbone(), rows, spans=SPAN, layers=[-1])[:, 0, 0]
    expected = [stock_states(backbone(), each)[-1, -2] for each in (text[4 * 48 :], "a word")]
    np.testing.assert_allclose(found, expected, atol=1e-4)


@pytest.mark.parametrize(
    ("cells", "message"),
    [
        ({"to": 99}, "runs from 2 to 99, in a text of 18 characters"),
        ({"at": -1}, "runs from -1 to 7"),
        ({"at": 2.5}, "runs from 2.5 to 7"),
        ({"at": np.nan}, "is empty"),
        ({"at": 7}, "is empty"),
        ({"at": 1, "to": 2}, "holds no token"),
        ({"at": 8, "to": 18}, "lies past the 5 tokens that are read"),
        ({"word_at": 3}, 'should be "vivid", but at "word_at" 3 the text has "ivid "'),
    ],
)
def test_a_bad_span_is_refused_by_row(backbone, cells, message):
    good = {"id": "good", "text": "a vivid word story", "at": 2, "to": 7, "word": "vivid", "word_at": 2}
    rows = pd.DataFrame([good, good | cells | {"id": "bad"}])
    with pytest.raises(UserError, match=f'id "bad", the span "\\w+" {message}'):
        embed(backbone(), rows, spans=SPAN | {"word": Span("word_at", text="word")}, max_length=5)


def test_settings_that_cannot_work_are_refused(backbone):
    rows = pd.DataFrame({"id": ["0"], "title": "a", "text": "a word", "at": 0, "to": 1})
    with pytest.raises(UserError, match="sees no other"):
        embed(backbone("llama"), rows, pooling=["cls"])
    with pytest.raises(UserError, match="only column in its part"):
        embed(backbone(), rows, Data(template={"all": "{text} {title}"}), spans=SPAN)


@pytest.mark.cuda
def test_a_gpu_gives_the_same_spans_as_a_cpu(backbone, monkeypatch):
    rows = tiny.table(20, longest=90).assign(at=0, to=9)
    on_gpu = embed(backbone(), rows, spans=SPAN, pooling=list(POOLINGS), precision="fp32")
    monkeypatch.setenv("ACCELERATE_USE_CPU", "true")
    np.testing.assert_allclose(on_gpu, embed(backbone(), rows, spans=SPAN, pooling=list(POOLINGS)), atol=1e-3)


def test_rows_shared_out_over_devices_come_back_in_order(backbone, monkeypatch):
    rows = tiny.table(11).assign(at=0, to=6)
    alone = embed(backbone(), rows, spans=SPAN)
    monkeypatch.setattr("finetune.inference.passes.devices", lambda: [torch.device("cpu")] * 3)
    monkeypatch.setattr("finetune.inference.passes._TOKENS_A_DEVICE", 1)
    embedder = Embedder(backbone(), Data(text=["text"]), Embed(spans=SPAN), "auto")
    passes = []
    shared = embedder.embed(embedder.batcher(rows), passes.append)
    assert len(passes) == 3
    np.testing.assert_allclose(np.stack(shared, axis=2), alone, atol=1e-5)


def test_a_backbone_that_overflows_fp16_goes_on_in_fp32(backbone, tmp_path, monkeypatch, capsys):
    model = AutoModel.from_pretrained(backbone("llama"))
    model.layers[0].mlp.down_proj.weight.data *= 1e6
    model.save_pretrained(tmp_path)
    tiny.tokenizer("llama").save_pretrained(tmp_path)

    def embed():
        embedder = Embedder(str(tmp_path), Data(text=["text"]), Embed(), "auto")
        return embedder.embed(embedder.batcher(tiny.table(4)))

    expected = embed()
    monkeypatch.setattr("finetune.probes.embedder.computes_for", lambda precision, fast: [Compute("fp16", fast)])
    np.testing.assert_array_equal(embed(), expected)
    assert "going on in fp32" in capsys.readouterr().out

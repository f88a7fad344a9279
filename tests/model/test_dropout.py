import numpy as np
import pytest
import torch
from torch.nn import functional

from finetune.model.backbones.dropout import dropout_keys
from finetune.model.backbones.load import load_backbone
from finetune.model.backbones.source import BackboneSource
from tests import tiny

HIDDEN, ATTENTION = 0.125, 0.25


@pytest.mark.parametrize("family", [*tiny.FAMILIES, "gpt2", "opt", "t5", "qwen3.5"])
def test_each_rate_acts_just_where_the_family_is_said_to_have_it(backbone, monkeypatch, family):
    source = BackboneSource(backbone(family))
    model, used = load_backbone(source, HIDDEN, attention_dropout=ATTENTION).train(), set()
    dropout, attend = functional.dropout, functional.scaled_dot_product_attention

    def watched_dropout(values, p=0.5, training=True, inplace=False):
        used.add(p if training else 0)
        return dropout(values, p, training, inplace)

    def watched_attention(query, key, value, attn_mask=None, dropout_p=0.0, *arguments, **options):
        used.add(dropout_p)
        return attend(query, key, value, attn_mask, dropout_p, *arguments, **options)

    monkeypatch.setattr(functional, "dropout", watched_dropout)
    monkeypatch.setattr(functional, "scaled_dot_product_attention", watched_attention)
    with torch.no_grad():
        model(tiny.batcher(source).batch(np.arange(9), "cpu"), [source.depth])
    said = zip((ATTENTION, HIDDEN), dropout_keys(source.config), strict=True)
    assert used - {0} == {rate for rate, keys in said if keys}


def test_keys_of_task_heads_and_of_other_families_do_not_count(backbone):
    assert dropout_keys(BackboneSource(backbone("llama", hidden_dropout=0.1)).config) == (["attention_dropout"], [])
    assert dropout_keys(BackboneSource(backbone("distilbert")).config) == (["attention_dropout"], ["dropout"])

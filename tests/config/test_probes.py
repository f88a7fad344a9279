import pytest

from finetune.config.rules import check_rules
from finetune.errors import UserError
from tests.probes.probes import CHOICE, SPANS, settings


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"cv.only": [0]}, "cv.only does nothing"),
        ({"cv.full_fits": 2}, "would repeat one fit"),
        ({"seed": 1}, "seed does nothing with head.kind=ridge"),
        ({"head.gamma": 1}, "head.gamma does nothing with head.kind=ridge"),
        ({"head.kind": "kernel", "head.svr.c": 2}, "head.svr.c does nothing"),
        ({"head.kind": "svr", "head.penalty": 2}, "head.penalty does nothing"),
        ({"head.kind": "svr", "head.gamma": [1, 2]}, "takes one head.gamma"),
        ({"head.mlp.epochs": 2}, "set head.kind to span_mlp"),
        ({"head.feature_share": 0.5}, "without data.features"),
        ({"head.penalty": [1, 0]}, "must be above 0"),
        ({"embed.pooling": []}, "at least one value"),
        ({"model.backbone": ["a", "a"]}, "each only once"),
        ({"embed.spans.it.start": "at"}, "embed.spans.it needs start"),
        ({"embed.spans": SPANS, "data.text": ["title", "text"]}, "several text columns"),
        ({"embed.spans.it": {"start": "a", "end": "b", "within": "txet"}}, 'Did you mean "text"'),
        (CHOICE | {"data.targets": "a"}, "needs 2 spans in embed.spans, and there are 3"),
    ],
)
def test_a_setting_that_cannot_act_is_refused(tmp_path, changes, message):
    with pytest.raises(UserError, match=message):
        check_rules(settings(tmp_path, "backbone", "train.csv", changes), set(changes))


def test_a_recipes_value_may_lie_idle(tmp_path):
    config = settings(tmp_path, "backbone", "train.csv", {"head.mlp.epochs": 2})
    check_rules(config, set())
    with pytest.raises(UserError, match="does nothing"):
        check_rules(config, {"head.mlp.epochs"})

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from datasets import Dataset

import finetune
from tests import tiny

ROWS = tiny.table(11, seed=1)[["text", "topic"]].rename(columns={"text": "body"}).assign(id=range(11))


def assert_scored(found, run, name="score"):
    np.testing.assert_allclose(found[name], finetune.load(run).submission["score"], rtol=1e-5)
    assert list(found["id"]) == list(range(11)) and list(found["topic"]) == list(ROWS["topic"])


def test_a_batch_comes_back_as_the_same_kind(folds):
    scorer = finetune.Scorer(folds(), text="body", keep=["topic"])
    for batch in (ROWS, pa.Table.from_pandas(ROWS), {name: ROWS[name].to_numpy() for name in ROWS}):
        found = scorer(batch)
        assert type(found) is type(batch)
        assert_scored(found.to_pydict() if isinstance(found, pa.Table) else found, folds())
    assert list(scorer(ROWS.drop(columns="id"))) == ["topic", "score"]
    assert scorer(ROWS[:0]).shape == (0, 3)
    with pytest.raises(finetune.UserError, match='no column "body"'):
        scorer(ROWS.drop(columns="body"))


@pytest.mark.parametrize("batched", [True, False])
def test_a_data_set_keeps_its_labels(folds, batched):
    labelled = Dataset.from_pandas(ROWS.assign(score=1.0))
    with pytest.raises(finetune.UserError, match="would replace"):
        labelled.map(finetune.Scorer(folds(), text="body"), batched=batched)
    found = labelled.map(finetune.Scorer(folds(), text="body", prefix="pred_"), batched=batched, batch_size=4)
    assert_scored(found.to_dict(), folds(), "pred_score")
    assert set(found["score"]) == {1.0}


def test_ray_gives_the_same_scores(folds, monkeypatch, request):
    monkeypatch.setenv("RAY_USAGE_STATS_ENABLED", "0")
    monkeypatch.setenv("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")  # Keeps every service on loopback.
    monkeypatch.setenv("PYTHONPATH", str(request.config.rootpath))
    ray = pytest.importorskip("ray")
    # Even with the dashboard and usage statistics off, this process would ask cloud metadata services where it runs.
    monkeypatch.setattr(ray._private.node.Node, "start_api_server", lambda *given, **named: None)
    small = {"num_cpus": 2, "num_gpus": 0, "object_store_memory": 100 << 20}
    with ray.init(address="local", include_dashboard=False, _node_ip_address="127.0.0.1", **small):
        scored = ray.data.from_pandas(ROWS).map_batches(
            finetune.Scorer,
            fn_constructor_args=[str(folds())],
            fn_constructor_kwargs={"text": "body", "keep": ["topic"]},
            batch_size=4,
            compute=ray.data.ActorPoolStrategy(size=1),
        )
        assert_scored(pd.DataFrame(scored.take_all()).sort_values("id"), folds())

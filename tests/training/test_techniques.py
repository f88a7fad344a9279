"""Every shipped pooling, loss, adapter and recipe, and each training technique, through whole runs."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import finetune
from finetune import api
from tests import tiny

CONF = Path(__file__).parents[2] / "conf"
# The defaults give one run, and Huber's loss is the smooth L1 loss where both bend at 1.
ALIKE = [{"pooling=mean", "loss=mse", "adapter=none"}, {"loss=huber", "loss=smooth_l1"}]
# These need another task than regression: see tests/test_tasks.py.
OF_OTHER_TASKS = {
    "ordinal",
    "cross_entropy",
    "bradley_terry",
    "margin",
    "essay_grades",
    "answer_preference",
    "toxicity_pairs",
}
SHIPPED = [
    f"{group}={file.stem}"
    for group in ("pooling", "loss", "adapter", "recipe")
    for file in sorted((CONF / group).glob("*.yaml"))
    if file.stem not in OF_OTHER_TASKS
]
TECHNIQUES = [
    "train.ema=0.9",
    "train.awp.rate=0.01 train.awp.bound=0.1 train.awp.from_epoch=1",
    "model.freeze_layers=2",
    "model.freeze_embeddings=true",
    "model.reinit_layers=1",
    "train.layer_decay=0.5",
    "train.schedule=cosine",
    "train.clip_norm=1e-7",
    "data.features=[extra]",
    "data.weight=extra",
    "loss.weights=[1,9]",
    "infer.max_length=12",
    "seed=1",
    "adapter=lora model.freeze_layers=1 pooling=lstm loss=mcrmse train.ema=0.9 data.features=[extra]",
]
ESSAY_TARGETS = ["cohesion", "syntax", "vocabulary", "phraseology", "grammar", "conventions"]
PREDICT_ALL = """
import pathlib, sys, finetune
for run in map(pathlib.Path, sys.argv[1:]):
    loaded = finetune.load(run)
    loaded.predict(loaded.test_rows).to_parquet(run / "again.parquet")
"""


def table(rows, seed):
    """It has the columns of every recipe."""
    frame = tiny.table(rows, seed, longest=70).assign(extra=np.arange(rows) % 5 + 1.0)
    frame.loc[:2, "text"] = ["", "clear", "no sentence end"]
    names = {
        "text_id": "id",
        "student_id": "id",
        "full_text": "text",
        "prompt_id": "topic",
        "content": "score",
        "wording": "size",
        "anchor": "topic",
        "target": "text",
        "context": "topic",
    }
    return frame.assign(
        **{name: frame[column] for name, column in (names | dict.fromkeys(ESSAY_TARGETS, "score")).items()}
    )


def train(case, backbone, out, *more):
    overrides = [*case.split(), *more]
    values = {
        "model.backbone": backbone("roberta", num_hidden_layers=11 if "frozen" in case else 3),
        "cv.folds": 2,
        "train.epochs": 2,
    }
    if "recipe=summaries" in case:
        prompts = {"prompt_id": [f"topic {k}" for k in range(4)], "prompt_title": "a story", "prompt_question": "idea?"}
        values["join"] = pd.DataFrame(prompts | {"prompt_text": tiny.table(4, 5)["text"]})
    if "recipe" not in case:
        values |= {"id": "id", "text": "text", "targets": ["score", "size"], "train.lr": 1e-3}
    return api.train(table(24, 0), test=table(5, 1), out=out, overrides=overrides, **values)


@pytest.fixture(scope="module")
def runs(backbone, tmp_path_factory):
    """Each case's run, all of which one new process has then reloaded."""
    folder = tmp_path_factory.mktemp("techniques")
    made = {case: train(case, backbone, folder / str(index)) for index, case in enumerate([*SHIPPED, *TECHNIQUES])}
    subprocess.run(
        [sys.executable, "-c", PREDICT_ALL, *(run.path for run in made.values())], check=True, cwd=CONF.parent
    )
    return made


@pytest.mark.xdist_group("techniques")
@pytest.mark.parametrize("case", [*SHIPPED, *TECHNIQUES])
def test_it_trains_acts_reloads_and_ignores_the_token_budget(runs, backbone, tmp_path, case):
    run = runs[case]
    predictions = tiny.predictions(run)
    for other, theirs in runs.items():
        if other != case and not any({case, other} <= alike for alike in ALIKE):
            assert np.abs(predictions[:, 0] - tiny.predictions(theirs)[:, 0]).max() > 1e-5, other
    pd.testing.assert_frame_equal(pd.read_parquet(run.path / "again.parquet"), run.submission, rtol=1e-5)
    small = train(case, backbone, tmp_path, "train.token_budget=40")
    np.testing.assert_allclose(tiny.predictions(small), predictions, atol=1e-4)


@pytest.mark.parametrize("family", tiny.FAMILIES)
@pytest.mark.parametrize("adapter", ["lora", "qlora"])
def test_adapters_train_and_reload_on_every_family(trained, family, adapter):
    test = tiny.table(5, seed=1)
    run = trained(f"adapter={adapter}", "train.lr=1e-2", "train.evals_per_epoch=2", family=family, test=test)
    from safetensors.numpy import load_file

    saved = load_file(run.path / "fold-0/adapter/adapter_model.safetensors")
    assert all("lora_" in name for name in saved)
    assert all(values.any() for name, values in saved.items() if "pooler" not in name)
    assert not (run.path / "fold-0/backbone").exists()
    pd.testing.assert_frame_equal(finetune.load(run.path).predict(test), run.submission, rtol=1e-5)


@pytest.mark.parametrize("family", ["deberta-v1", "deberta-v3", "llama"])
def test_plain_peft_opens_a_saved_adapter_to_the_same_states(trained, backbone, family):
    import torch
    from peft import PeftModel
    from transformers import AutoModel

    from finetune.inference.predictor import PredictOptions
    from finetune.training.fine_tuned import FineTunedPredictor

    run = trained("adapter=lora", "train.lr=1e-2", family=family)
    theirs = PeftModel.from_pretrained(AutoModel.from_pretrained(backbone(family)), run.path / "fold-0/adapter")
    ours = FineTunedPredictor(run, PredictOptions())._regressor("fold-0", 0, 1).backbone
    batch = tiny.batcher(ours.source).batch(np.arange(1), "cpu")
    expected = theirs(input_ids=batch.ids[None]).last_hidden_state[0]
    torch.testing.assert_close(ours(batch, [3])[0], expected, atol=1e-4, rtol=1e-4)
    with theirs.disable_adapter():
        assert (theirs(input_ids=batch.ids[None]).last_hidden_state[0] - expected).abs().max() > 0.01


def test_an_evaluation_does_not_disturb_four_bit_training(trained):
    overrides = ["adapter=qlora", "train.epochs=2", "train.precision=bf16"]
    np.testing.assert_array_equal(
        *(tiny.predictions(trained(*overrides, *more)) for more in ([], ["train.evals_per_epoch=1"]))
    )

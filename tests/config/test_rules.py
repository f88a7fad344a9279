import re

import pytest

from finetune import api
from finetune.errors import UserError

DATA = "data.train=a.csv data.text=text data.targets=[x,y]"
POOL = "pseudo.pool=p.csv pseudo.teachers=runs/a"


def compose(arguments):
    return api.compose("train", f"{DATA} {arguments}".split())


# What is refused, words of the message, and a further argument that makes it sound.
REFUSED = [
    ("adapter.rank=4", "adapter.rank does nothing", "adapter=lora"),
    ("adapter.alpha=32", "adapter.alpha does nothing", "adapter=qlora"),
    ("adapter.dropout=0.1", "adapter.dropout does nothing", "adapter=lora"),
    ("adapter.modules=query", "adapter.modules does nothing", "adapter=lora"),
    ("adapter=lora adapter.modules=[]", "is empty", "adapter.modules=null"),
    ("adapter=lora model.reinit_layers=1", "are frozen", "adapter=none"),
    ("adapter=qlora model.reinit_layers=1", "are 4-bit", "model.reinit_layers=0"),
    ("adapter=lora model.freeze_embeddings=true", "does nothing", "adapter=none"),
    ("model.freeze_layers=2 model.freeze_embeddings=false", "does nothing", "model.freeze_layers=0"),
    ("train.keep=best", "needs evaluations", "train.evals_per_epoch=1"),
    ("train.patience=1", "needs evaluations", "train.evals_per_epoch=1"),
    ("train.keep=best train.evals_per_epoch=2 cv.folds=0", "needs validation rows", "cv.folds=2"),
    ("train.evals_per_epoch=2 cv.folds=0", "does nothing", "cv.folds=2"),
    ("train.keep=best train.evals_per_epoch=1 train.epochs=1", "one evaluation", "train.epochs=2"),
    ("train.patience=2 train.evals_per_epoch=1", "ends after 3 evaluations", "train.epochs=4"),
    ("train.power=2", "train.power does nothing", "train.schedule=polynomial"),
    ("train.schedule=cosine train.warmup=1", "no steps to decay", "train.warmup=0.5"),
    ("train.awp.bound=0.1", "train.awp.bound does nothing", "train.awp.rate=1e-5"),
    ("train.awp.rate=1e-5 train.epochs=1", "starts in epoch 2", "train.awp.from_epoch=1"),
    ("cv.column=k cv.seed=1", "cv.seed does nothing", "cv.column=null"),
    ("cv.from_run=runs/a cv.folds=3", "cv.folds does nothing", "~cv.folds"),
    ("cv.from_run=runs/a cv.column=k", "both import folds", "cv.column=null"),
    ("cv.column=k cv.folds=0", "cannot import", "cv.column=null"),
    ("cv.folds=0 cv.seed=1", "cv.seed does nothing", "cv.folds=2"),
    ("cv.folds=0 cv.group=g", "cv.group does nothing", "cv.folds=2"),
    ("cv.folds=0 cv.only=0", "no folds to choose", "cv.folds=2"),
    ("cv.only=[0,5]", "folds are 0 to 4", "cv.column=k"),
    ("cv.only=[]", "is empty", "cv.only=0"),
    ("cv.only=-1", "numbered from 0", "cv.only=0"),
    ("cv.predict_with=full", "cv.full_fits=1", "cv.full_fits=1"),
    ("cv.predict_with=folds cv.folds=0", "has no models", "cv.predict_with=full"),
    ("pseudo.weight=1", "pseudo.weight does nothing", POOL),
    ("pseudo.stage=first", "pseudo.stage does nothing", POOL),
    ("pseudo.pool=p.csv", "needs pseudo.teachers", POOL),
    ("pseudo.teachers=runs/a", "needs pseudo.pool", POOL),
    (f"{POOL} pseudo.epochs=2", "pseudo.epochs does nothing", "pseudo.stage=first"),
    (f"{POOL} pseudo.stage=first pseudo.weight=1", "pseudo.weight does nothing", "pseudo.stage=mixed"),
    ("loss.arcface.scale=9", "share is 0", "loss=arcface"),
    ("loss=arcface loss.arcface.column=c loss.arcface.classes=4", "gives the classes", "loss.arcface.column=null"),
    ("data.targets=x loss.weights=[2]", "with one target", "loss.weights=null"),
    ("pooling.mix=concat", "with one layer", "pooling.layers=all"),
    ("pooling.part=txet", 'Did you mean "text"', "pooling.part=text"),
    ("data.template.a={text}", "data.text does nothing", "~data.text"),
    ("data.template.a={ ~data.text", "data.template", "data.template.a={text}"),
    ("data.cut_order=text", "one part", "data.text=[text,title]"),
    ("data.join=b.csv", "needs data.join_on", "data.join_on=k"),
    ("data.join_on=k", "data.join_on does nothing", "data.join=b.csv"),
    ("data.train=a.parquet data.encoding=cp1252", "data.encoding does nothing", "data.test=b.csv"),
    ("data.train=a.jsonl.zst data.encoding=cp1252", "does nothing", "data.test=hf://datasets/a/b/c.csv"),
    ("data.targets=[x,x]", '"x" twice', "data.targets=x"),
    ("data.features=x", "both a target and an input", "data.features=z"),
    ("data.text=[text,y]", "both a target and an input", "data.targets=x"),
    ("~data.train", "data.train is not set", "data.train=a.csv"),
    ("~data.text", "data.text is not set", "data.text=text"),
    ("~data.targets", "data.targets is not set", "data.targets=x"),
    ("tracking.project=p", "tracking.project does nothing", "tracking=wandb"),
    ("sweep.keep_best=2", "without -m", "~sweep"),
    ("trust_code=true", "trust_code does nothing", "pseudo.pool=pool.csv pseudo.teachers=runs/a"),
]


@pytest.mark.parametrize(("arguments", "message", "fix"), REFUSED)
def test_refused_until_fixed(arguments, message, fix):
    with pytest.raises(UserError, match=re.escape(message)):
        compose(arguments)
    assert compose(f"{arguments} {fix}").data.targets


def test_a_shipped_recipes_value_may_lie_idle():
    config = compose("recipe=essays train.schedule=cosine")
    assert (config.train.schedule, config.train.power) == ("cosine", 3)


def test_a_probe_shares_the_rules_for_folds():
    with pytest.raises(UserError, match=r"cv\.seed does nothing"):
        api.compose("probe", f"{DATA} cv.column=k cv.seed=1".split())

"""`model.init_from`: whether another run's weights fit these settings."""

from finetune.config.parse import parse
from finetune.config.train import TrainConfig
from finetune.errors import UserError
from finetune.runs.run import Run


def check_start(run: Run, config: TrainConfig, backbone: str) -> bool:
    """Refuse a starting run whose weights do not fit these settings. Returns whether its head fits too.

    `backbone` is the fingerprint of `model.backbone`.
    """
    if run.kind != "train":
        raise UserError(f"model.init_from: {run} is a {run.kind} run. Name one made by `finetune train`.")
    theirs = parse(TrainConfig, run.config)
    if run.manifest["made_from"]["model.backbone"] != backbone:
        raise UserError(
            f"model.init_from: {run} has another backbone. Set model.backbone={theirs.model.backbone}, with the "
            "files that it held then."
        )
    for key in ("kind", "rank", "alpha", "modules"):
        if (value := getattr(theirs.adapter, key)) != getattr(config.adapter, key):
            raise UserError(f"model.init_from: {run} has adapter.{key}={value}. Use the same adapter settings.")
    if config.adapter.kind != "none" and (frozen := theirs.model.freeze_layers) != config.model.freeze_layers:
        raise UserError(f"model.init_from: {run} has adapters on other layers. Set model.freeze_layers={frozen}.")
    same_columns = (theirs.data.targets, theirs.data.features) == (config.data.targets, config.data.features)
    return same_columns and theirs.pooling == config.pooling

"""From a table's rows to the batches that a regressor reads: the one path for training and every prediction."""

import pandas as pd

from finetune.config.train import TrainConfig
from finetune.data.batch import Batcher
from finetune.data.encode import encode
from finetune.errors import UserError
from finetune.model.source import BackboneSource


def make_batcher(
    rows: pd.DataFrame, config: TrainConfig, source: BackboneSource, unit: str | None, length: int
) -> Batcher:
    """`unit` is the per-token array that the head pools by."""
    encoded = encode(rows, config.data, source.tokenizer, length, arrays=[unit] if unit else [])
    if (highest := encoded.ids.max(initial=0)) >= (words := getattr(source.config, "vocab_size", highest + 1)):
        raise UserError(
            f'The tokenizer of "{source.name}" gives token {highest:,}, and its model has {words:,} embeddings. '
            "After adding tokens, call resize_token_embeddings and save the model again."
        )
    features = rows[config.data.features].to_numpy(float) if config.data.features else None
    return Batcher(encoded, features=features, window=source.position_limit, part=config.pooling.part, unit=unit)

"""Where a backbone comes from, and what can be known of it without reading its weights."""

import re
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from functools import cached_property
from pathlib import Path
from pickle import UnpicklingError
from typing import Any, Literal

import pandas as pd

from finetune.config.data import Data
from finetune.data.encode import Encoded, encode
from finetune.errors import UserError, is_path

# These number their positions from `pad_token_id + 1`.
OFFSET_POSITIONS = frozenset(
    {"roberta", "xlm-roberta", "xlm-roberta-xl", "camembert", "mpnet", "longformer", "data2vec-text", "luke"}
    | {"roberta-prelayernorm", "ibert", "xmod"}
)


@contextmanager
def quiet_transformers() -> Iterator[None]:
    """Hide reports of unused task heads and the bars for reading and writing weights. Download bars stay."""
    from transformers.utils import logging

    verbosity = logging.get_verbosity()
    logging.set_verbosity_error()
    hook = logging.set_tqdm_hook(lambda bar, args, kwargs: bar(*args, **(kwargs | {"disable": True})))
    try:
        yield
    finally:
        logging.set_tqdm_hook(hook)
        logging.set_verbosity(verbosity)


def split_revision(name: str) -> tuple[str, str | None]:
    found = None if is_path(name) else re.fullmatch(r"(.+)@([0-9a-f]{40})", name)
    return (found[1], found[2]) if found else (name, None)


def cached_revision(name: str) -> str | None:
    """The commit of a Hub model that this machine last fetched."""
    from huggingface_hub import try_to_load_from_cache

    with suppress(ValueError):  # Not a Hub name either. Opening the backbone says so.
        if not is_path(name) and isinstance(path := try_to_load_from_cache(name, "config.json"), str):
            return Path(path).parent.name
    return None


class BackboneSource:
    """A folder, a Hub name, or `name@commit`. The tokenizer is the backbone's own unless `tokenizer` names a folder.

    `revision` is the Hub commit that the config came from. Everything else is then read from the same one.
    """

    def __init__(self, name: str | Path, tokenizer: str | Path | None = None) -> None:
        from transformers import AutoConfig

        self.name, self.revision = split_revision(str(name))
        self._tokenizer_name = str(tokenizer or self.name)
        self.config = self.read(AutoConfig, "config")
        self.revision = self.revision or cached_revision(self.name)
        if self.config.is_encoder_decoder or not hasattr(self.config, "num_hidden_layers"):
            raise UserError(
                f'model.backbone "{name}" is a {self.config.model_type} model, not a plain text encoder or decoder. '
                "Choose one such as microsoft/deberta-v3-base."
            )
        self.width: int = self.config.hidden_size
        self.depth: int = self.config.num_hidden_layers

    def read(self, loader: Any, what: str, name: str | None = None, **options: Any) -> Any:
        """`loader.from_pretrained`, which never runs code that came with the files."""
        from safetensors import SafetensorError

        name = name or self.name
        options |= {"revision": self.revision} if self.revision and name == self.name else {}
        try:
            with quiet_transformers():
                return loader.from_pretrained(name, trust_remote_code=False, **options)
        except (SafetensorError, UnpicklingError) as error:
            raise UserError(
                f'The {what} of the backbone "{name}" are damaged or incomplete. Copy or download them again; in a '
                "git clone, run `git lfs pull`."
            ) from error
        except (OSError, ValueError) as error:
            reason = str(error).strip().partition("\n")[0]
            raise UserError(
                f'Could not read the {what} of the backbone "{name}": {reason} '
                "Set model.backbone to a Hugging Face Hub name, or to a folder written by save_pretrained."
            ) from error

    @cached_property
    def tokenizer(self) -> Any:
        from transformers import AutoTokenizer

        tokenizer = self.read(AutoTokenizer, "tokenizer", self._tokenizer_name)
        # With no vocabulary file, transformers builds a tokenizer that reads every word as unknown.
        if len(tokenizer) <= len(tokenizer.all_special_tokens) + 2:
            raise UserError(f'The backbone "{self._tokenizer_name}" has no tokenizer files. Save its tokenizer there.')
        return tokenizer

    def encode(self, rows: pd.DataFrame, data: Data, length: int, arrays: Collection[str] = ()) -> Encoded:
        """The tokens that this backbone reads, in every kind of run."""
        encoded = encode(rows, data, self.tokenizer, length, arrays=arrays)
        if (highest := encoded.ids.max(initial=0)) >= (words := getattr(self.config, "vocab_size", highest + 1)):
            raise UserError(
                f'The tokenizer of "{self.name}" gives token {highest:,}, and its model has {words:,} embeddings. '
                "After adding tokens, call resize_token_embeddings and save the model again."
            )
        return encoded

    @cached_property
    def skeleton(self) -> Any:
        """The model's modules, with shapes but no values."""
        import torch
        from transformers import AutoModel

        with torch.device("meta"):
            return AutoModel.from_config(self.config, trust_remote_code=False)

    @property
    def position_limit(self) -> int | None:
        """The most tokens in one attention sequence. DeBERTa's relative positions have no limit."""
        config = self.config
        limit = getattr(config, "max_position_embeddings", None)
        if not limit or limit < 0 or not getattr(config, "position_biased_input", True):
            return None
        return int(limit) - self.first_position

    @property
    def first_position(self) -> int:
        return self.config.pad_token_id + 1 if self.config.model_type in OFFSET_POSITIONS else 0

    @property
    def is_decoder(self) -> bool:
        """Whether a token sees only those before it."""
        from transformers.models.auto import modeling_auto as auto

        kind = self.config.model_type
        causal = kind in auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES and kind not in auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES
        return causal and kind != "xlnet" and not getattr(self.config, "use_bidirectional_attention", False)


def save_copy(source: BackboneSource, folder: Path, half: bool) -> None:
    """Write a backbone and its tokenizer to `folder`, with `half` in at most 16 bits a weight."""
    import torch
    from transformers import AutoModel

    model = source.read(AutoModel, "weights", dtype="auto")
    with quiet_transformers():
        (model.half() if half and model.dtype == torch.float32 else model).save_pretrained(folder)
        source.tokenizer.save_pretrained(folder)


def resolve_layers(asked: list[int] | Literal["all"], depth: int, key: str) -> list[int]:
    """The layers that the setting `key` names, from 0 (the embeddings' output) to `depth`."""
    if asked == "all":
        return list(range(depth + 1))
    if not asked or any(not -depth - 1 <= layer <= depth for layer in asked):
        raise UserError(
            f"{key} is {asked}, and this backbone has {depth} layers. "
            f"List layers from 0 (the embeddings) to {depth}, or from -1 (the top) to {-depth - 1}."
        )
    layers = [layer % (depth + 1) for layer in asked]
    if len(set(layers)) < len(layers):
        raise UserError(f"{key} is {asked}, which names a layer twice. List each once.")
    return layers

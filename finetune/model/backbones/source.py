"""Where a backbone comes from, and what can be known of it without reading its weights."""

import json
import os
import re
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from copy import deepcopy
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
# Of these encoder-decoders, the encoder is a model of its own.
_WITH_ENCODER = ("t5", "mt5", "umt5")
# What stands before the names of the text model's weights in a multimodal checkpoint, in the old layout or the new.
_TEXT_PREFIXES = (r"^language_model\.model\.", r"^model\.language_model\.", r"^language_model\.")


@contextmanager
def quiet_transformers() -> Iterator[None]:
    """Hide reports of unused task heads and the bars for reading and writing weights. Download bars stay."""
    from transformers.utils import logging

    verbosity, bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging._tqdm_active = False  # `disable_progress_bar` would hide the downloads too.
    try:
        yield
    finally:
        logging._tqdm_active = bars
        logging.set_verbosity(verbosity)


@contextmanager
def _without_conversion() -> Iterator[None]:
    """For `.bin` weights, transformers would download a converted copy too, in a thread that delays the exit."""
    name = "DISABLE_SAFETENSORS_CONVERSION"
    ours = name not in os.environ
    os.environ.setdefault(name, "1")
    try:
        yield
    finally:
        if ours:
            os.environ.pop(name, None)


def split_revision(name: str) -> tuple[str, str | None]:
    # A run adds its commit to the name that the user gave, which may already end in it.
    found = None if is_path(name) else re.fullmatch(r"([^@]+)(?:@([0-9a-f]{40}))+", name)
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
    Of a multimodal checkpoint, the backbone is the text model, and of T5 the encoder.
    """

    def __init__(self, name: str | Path, tokenizer: str | Path | None = None) -> None:
        from transformers import AutoConfig

        self.name, self.revision = split_revision(str(name))
        self._tokenizer_name = str(tokenizer or self.name)
        whole = self.read(AutoConfig, "config")
        self.revision = self.revision or cached_revision(self.name)
        self.config = config = _text_config(whole)
        self._multimodal = config is not whole
        both_halves = whole.is_encoder_decoder and config.model_type not in _WITH_ENCODER
        if both_halves or not hasattr(config, "num_hidden_layers"):
            raise UserError(
                f'model.backbone "{name}" is a {whole.model_type} model, not a plain text encoder or decoder. '
                "Choose one such as microsoft/deberta-v3-base."
            )
        # These only say what the publisher's own code wanted back.
        config.return_dict, config.output_attentions, config.output_hidden_states = True, False, False
        self.width: int = config.hidden_size
        # OPT-350m projects its top layer down. A backbone fills the rest of `width` with zeros.
        self.top_width: int = getattr(config, "word_embed_proj_dim", self.width)
        self.depth: int = config.num_hidden_layers

    def read(self, loader: Any, what: str, name: str | None = None, **options: Any) -> Any:
        """`loader.from_pretrained`, which never runs code that came with the files."""
        from safetensors import SafetensorError

        name = name or self.name
        options |= {"revision": self.revision} if self.revision and name == self.name else {}
        try:
            with quiet_transformers(), _without_conversion():
                return loader.from_pretrained(name, trust_remote_code=False, **options)
        except (SafetensorError, UnpicklingError) as error:
            raise UserError(
                f'The {what} of the backbone "{name}" are damaged or incomplete. Copy or download them again; in a '
                "git clone, run `git lfs pull`."
            ) from error
        except ImportError as error:
            raise UserError(f'The backbone "{name}" needs another library. {" ".join(str(error).split())}') from error
        except (OSError, ValueError) as error:
            raise UserError(_why_unreadable(name, what, error)) from error

    def read_model(self, config: Any, **options: Any) -> tuple[Any, list[str]]:
        """The model under `config`, a copy of this one's, and the names of the weights that the files lack."""
        if self._multimodal:
            options["key_mapping"] = dict.fromkeys(_TEXT_PREFIXES, "")
        model, report = self.read(self._loader, "weights", config=config, output_loading_info=True, **options)
        if self._multimodal:
            model._weight_conversions = None  # Saving would put the prefix back, under a config that has none.
        return model, sorted(report["missing_keys"])

    @property
    def _loader(self) -> Any:
        from transformers import AutoModel, AutoModelForTextEncoding

        return AutoModelForTextEncoding if self.config.model_type in _WITH_ENCODER else AutoModel

    @property
    def quantized(self) -> bool:
        """Whether the checkpoint itself holds quantised weights."""
        return bool(getattr(self.config, "quantization_config", None))

    @cached_property
    def tokenizer(self) -> Any:
        from transformers import AutoTokenizer

        tokenizer = self.read(AutoTokenizer, "tokenizer", self._tokenizer_name)
        # With no vocabulary file, transformers builds a tokenizer that reads every word as unknown.
        if len(tokenizer) <= len(tokenizer.all_special_tokens) + 2:
            raise UserError(f'The backbone "{self._tokenizer_name}" has no tokenizer files. Save its tokenizer there.')
        _keep_saved_rules(tokenizer, Path(self._tokenizer_name))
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

        with torch.device("meta"), quiet_transformers():
            return self._loader.from_config(deepcopy(self.config), trust_remote_code=False)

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
        causal |= (
            kind.endswith("_text") and kind.removesuffix("_text") in auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES
        )
        both_ways = getattr(self.config, "use_bidirectional_attention", False) in (True, "all")
        return causal and kind != "xlnet" and not both_ways


def _keep_saved_rules(tokenizer: Any, folder: Path) -> None:
    """Have a run's or a bundle's tokenizer split text as it did when it was saved.

    transformers takes only the vocabulary from the file, and builds the rest in code that differs between its versions.
    """
    from tokenizers import Tokenizer

    home = folder.parent.parent if folder.name in ("backbone", "tokenizer") else folder.parent
    ours = re.fullmatch(r"backbone|tokenizer|base-\d+", folder.name) and (home / "run.json").is_file()
    if ours and (file := folder / "tokenizer.json").is_file() and hasattr(tokenizer, "backend_tokenizer"):
        saved = Tokenizer.from_file(str(file))
        for rule in ("normalizer", "pre_tokenizer", "post_processor"):
            setattr(tokenizer.backend_tokenizer, rule, getattr(saved, rule))


def _text_config(whole: Any) -> Any:
    """The config of the text model inside a multimodal one, or else `whole`."""
    if hasattr(whole, "num_hidden_layers") or (text := getattr(whole, "text_config", None)) is None:
        return whole
    from transformers.models.auto import modeling_auto as auto

    if whole.model_type not in auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES:
        return whole
    if quantization := getattr(whole, "quantization_config", None):
        text.quantization_config = dict(quantization)
        for key in quantization.keys() & {"llm_int8_skip_modules", "modules_to_not_convert"}:
            names = quantization[key] or ()
            text.quantization_config[key] = [re.sub("|".join(_TEXT_PREFIXES), "", each) for each in names]
    return text


def _why_unreadable(name: str, what: str, error: Exception) -> str:
    from huggingface_hub.errors import GatedRepoError, RepositoryNotFoundError

    if isinstance(error.__cause__, GatedRepoError):
        return (
            f'The backbone "{name}" is gated. Accept its terms at https://huggingface.co/{name}, then run '
            "`hf auth login`, or set HF_TOKEN."
        )
    if what == "config" and (base := _adapter_base(name, error)):
        return (
            f'model.backbone "{name}" holds only a peft adapter, for the model "{base}". Merge the two with peft\'s '
            "merge_and_unload, save that with its tokenizer, and name the new folder. To go on from a run of "
            "finetune, set model.init_from."
        )
    reason = str(error).strip().partition("\n")[0]
    private = isinstance(error.__cause__, RepositoryNotFoundError)
    return (
        f'Could not read the {what} of the backbone "{name}": {reason} '
        "Set model.backbone to a Hugging Face Hub name, or to a folder written by save_pretrained."
        + (" If it is private, run `hf auth login`." if private else "")
    )


def _adapter_base(name: str, error: Exception) -> str | None:
    """The model that a peft folder or repository adapts."""
    from transformers.utils import find_adapter_config_file

    if error.__cause__ is None or is_path(name):  # Otherwise the Hub has just failed, and would again.
        with suppress(OSError, ValueError):
            if file := find_adapter_config_file(name):
                return str(json.loads(Path(file).read_bytes()).get("base_model_name_or_path"))
    return None


def save_copy(source: BackboneSource, folder: Path, half: bool) -> None:
    """Write a backbone and its tokenizer to `folder`, with `half` in at most 16 bits a weight."""
    import torch

    model, _ = source.read_model(deepcopy(source.config), dtype="auto")
    shrink = half and model.dtype == torch.float32 and not source.quantized
    with quiet_transformers():
        (model.half() if shrink else model).save_pretrained(folder)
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

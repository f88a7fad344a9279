"""A tokenizer that makes a run's input by itself: evened text, replacements, fixed parts, separators and the cut."""

import re
import unicodedata
from collections.abc import Sequence
from dataclasses import replace
from itertools import groupby
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from tokenizers import Regex, Tokenizer, normalizers, pre_tokenizers, processors

from finetune.config.data import Data
from finetune.data.template import Part, input_parts
from finetune.data.tokenizer import reader_for
from finetune.errors import UserError
from finetune.exporting.original import BUNDLE, Inputs, Original
from finetune.runs.files import read_json, write_json
from finetune.tables.categories import feature_values

_FILLED = "Add filled=true, to prepare each text yourself as the model card will show"
# What Python's `strip` removes. Added tokens are normalised too, so one that is all spaces has to be left alone.
_SPACE, _INK = r"[\s\x1c-\x1f]", r"[^\s\x1c-\x1f]"
_MARGINS = rf"\A{_SPACE}+(?={_INK})|(?<={_INK}){_SPACE}+\z"


class StandaloneTokenizer:
    """`parts` are the one or two that the caller passes. With `filled`, the caller has rendered them."""

    def __init__(self, original: Original, filled: bool) -> None:
        self._original, self._data, self.filled = original, original.data, filled
        self._stored = stored = original.source.tokenizer
        self._all_parts = input_parts(self._data)
        self.parts = [part for part in self._all_parts if part.columns]
        self._refuse_what_cannot_be_said()

        row = pd.DataFrame({column: ["a"] for column in self._data.text_columns})
        sample = original.source.encode(row, replace(self._data, replace=[]), max(original.length, 4096))
        self._ids, self._types, self._owners = sample.ids, sample.arrays["type"], sample.arrays["part"]
        self.types = bool(self._types.any()) and getattr(original.source.config, "type_vocab_size", 0) > 1
        self.names = ["input_ids", "attention_mask", *["token_type_ids"] * self.types]
        spare = reader_for(stored).stand_in
        # A run never pads, so it may not have noticed a padding token that the model has no embedding for.
        pads = (stored.pad_token_id, stored.eos_token_id, stored.bos_token_id, stored.unk_token_id, 0)
        self.pad_id: int = next(each for each in pads if each is not None and each < original.source.config.vocab_size)
        self.stand_in = spare if len(self._all_parts) == 1 and (self._owners >= 0).all() else None
        # Users' text is never a control token, but a template that the caller fills in may hold some.
        fixed = "".join(text for part in self.parts for text in part.fixed)
        self.splits_controls = not (self._data.normalize and any(each in fixed for each in stored.all_special_tokens))

        # An added token splits a text before it is normalised, and each piece would then lose its outer spaces.
        for strip in (True, False):
            self.tokenizer = self._build(strip and not filled)
            if not len(wrong := self._misread(self.tokenizer, original.rows)):
                break
        else:
            self._refuse_misread(wrong)

    def _refuse_what_cannot_be_said(self) -> None:
        run, data = self._original.run, self._data
        if getattr(self._stored, "backend_tokenizer", None) is None:
            raise UserError(f"The tokenizer of {run} is written in Python, and has no tokenizer.json. So {BUNDLE}.")
        if len(self.parts) > 2:
            raise UserError(
                f"The input of {run} has {len(self.parts)} parts that hold columns, and a stock tokenizer takes one "
                f"text or a pair. Train with a template that puts them in two parts, or {BUNDLE}."
            )
        if data.cut_order and (len(self.parts) > 1 or data.cut_order[0] != self.parts[0].name):
            raise UserError(
                f"{run} cuts its input by data.cut_order, and a stock tokenizer cuts the longer text. Train without "
                f"it, or {BUNDLE}."
            )
        if data.cut == "both":
            raise UserError(
                f"{run} keeps both ends of a long text (data.cut=both), and a stock tokenizer keeps one. Train with "
                f"another data.cut, or {BUNDLE}."
            )
        mixed = [part.name for part in self.parts if part.fixed != ("", "")]
        if self.filled and not (mixed or data.replace):
            raise UserError(f"filled=true does nothing: {run} has no template or replacement to apply. Remove it.")
        if mixed and not self.filled:
            raise UserError(
                f"A tokenizer cannot fill in data.template.{mixed[0]} of {run}, which mixes a column with other "
                f"text. {_FILLED}, or {BUNDLE}."
            )
        if not self.filled and any("\\" in replacement for _, replacement in data.replace):
            raise UserError(
                f"A tokenizer cannot apply data.replace of {run}, which has a backslash in a replacement. "
                f"{_FILLED}, or {BUNDLE}."
            )

    def _build(self, strip: bool) -> Any:
        from transformers import PreTrainedTokenizerFast

        stored, length = self._stored, self._original.length
        backend = Tokenizer.from_str(stored.backend_tokenizer.to_str())
        steps: list[Any] = []
        if self._data.normalize:
            steps += [normalizers.Replace(Regex(_MARGINS), "")] * strip
            steps += [normalizers.Replace(Regex(r"\r\n?"), "\n"), normalizers.Replace(Regex("[\u00a0\u202f]"), " ")]
            steps += [normalizers.NFC()]
        for pattern, replacement in () if self.filled else self.parts[0].replacements:
            try:
                steps.append(normalizers.Replace(Regex(pattern.pattern), replacement))
            except Exception:  # tokenizers raises no narrower type.
                raise UserError(
                    f'A tokenizer cannot read the pattern "{pattern.pattern}" of data.replace. {_FILLED}, or {BUNDLE}.'
                ) from None
        if steps:
            backend.normalizer = normalizers.Sequence(steps + [backend.normalizer] * (backend.normalizer is not None))
        if letters := self._letters_of_controls(backend):
            first = [backend.pre_tokenizer] * (backend.pre_tokenizer is not None)
            backend.pre_tokenizer = pre_tokenizers.Sequence([*first, pre_tokenizers.Split(Regex(letters), "isolated")])
        backend.post_processor = self._layout()
        pad = stored.convert_ids_to_tokens(self.pad_id)
        side = "left" if self._data.cut == "end" else "right"
        backend.enable_truncation(length, direction=side)
        backend.enable_padding(pad_id=self.pad_id, pad_token=pad)
        return PreTrainedTokenizerFast(
            tokenizer_object=backend,
            model_max_length=length,
            truncation_side=side,
            model_input_names=self.names,
            split_special_tokens=self.splits_controls,
            **(stored.special_tokens_map | {"pad_token": pad}),
        )

    def _letters_of_controls(self, backend: Any) -> str:
        """A pattern for each letter of a control token that is also an ordinary word, as DeBERTa-v3's [SEP] is."""
        backend.encode_special_tokens = True
        backend.no_padding()
        controls = [each for each in self._stored.all_special_tokens if each != self._stored.unk_token]
        words = [
            each for each in controls if backend.token_to_id(each) in backend.encode(each, add_special_tokens=False).ids
        ]
        return "|".join(
            f"(?<={re.escape(word[:place])}){re.escape(letter)}(?={re.escape(word[place + 1 :])})"
            for word in words
            for place, letter in enumerate(word)
        )

    def _layout(self) -> Any:
        """The run's own layout of a sample row, with the columns' tokens taken out."""
        slots = {self._all_parts.index(part): f"${letter}" for part, letter in zip(self.parts, "AB", strict=False)}
        pieces, fixed = [], list[dict[str, Any]]()
        tokens = zip(self._ids.tolist(), self._types.tolist(), self._owners.tolist(), strict=True)
        for (slot, kind), run in groupby(tokens, lambda token: (slots.get(token[2]), token[1])):
            if slot is None:
                ids, slot = [token[0] for token in run], f"fixed{len(fixed)}"
                fixed.append({"id": slot, "ids": ids, "tokens": self._stored.convert_ids_to_tokens(ids)})
            pieces.append(f"{slot}:{kind}")
        single = [piece for piece in pieces if not piece.startswith("$B")]
        return processors.TemplateProcessing(single, pieces + ["$B:0"] * (single == pieces), fixed)

    def pooled_part(self) -> dict[str, Any] | None:
        """How a model finds `pooling.part` among the ids alone."""
        if (name := self._original.config.pooling.part) is None:
            return None
        separators = sorted(set(self._ids[self._owners < 0].tolist()))
        number = [part.name for part in self._all_parts].index(name)
        if not set(separators) <= set(self._stored.all_special_ids) or number not in self._owners:
            raise UserError(
                f"{self._original.run} pools over one part, and its tokenizer has no special token that shows where "
                f"the part begins. Train without pooling.part, or {BUNDLE}."
            )
        return {"separators": separators, "after": int((self._owners[: (self._owners == number).argmax()] < 0).sum())}

    def save(self, folder: Path) -> None:
        # Each call leaves its own padding and cut in the backend, and the file is to hold those for a batch.
        self.tokenizer(*["a"] * len(self.parts), padding=True, truncation=True)
        self.tokenizer.save_pretrained(folder)
        file = folder / "tokenizer_config.json"
        # The name that every version of transformers knows, for a class that takes tokenizer.json as it stands.
        write_json(file, read_json(file) | {"tokenizer_class": "PreTrainedTokenizerFast"})

    def texts(self, rows: pd.DataFrame) -> list[list[str]]:
        return passed_texts(rows, self.parts, self.filled)

    def inputs(self, rows: pd.DataFrame, tokenizer: Any = None) -> Inputs:
        return model_arguments(tokenizer or self.tokenizer, self.texts(rows), rows, self._data, self.names)

    def check(self, tokenizer: Any) -> bool:
        """Refuse a `tokenizer` that misreads the run's rows. Returns whether it also evens out untidy copies."""
        rows = self._original.rows
        if len(wrong := self._misread(tokenizer, rows)):
            self._refuse_misread(wrong)
        untidy = {
            column: [
                unicodedata.normalize("NFD", f" \n{text[:200]} é\r\n\r\nthe\u00a0end \r\n") for text in rows[column][:8]
            ]
            for column in self._data.text_columns
        }
        return not len(self._misread(tokenizer, rows[:8].assign(**untidy)))

    def _misread(self, tokenizer: Any, rows: pd.DataFrame) -> pd.DataFrame:
        encoded = self._original.source.encode(rows, self._data, self._original.length)
        found = tokenizer(*self.texts(rows), truncation=True)["input_ids"]
        expected = np.split(encoded.ids, encoded.offsets[1:-1])
        return rows[[(ids or [self.stand_in]) != each.tolist() for ids, each in zip(found, expected, strict=True)]]

    def _refuse_misread(self, wrong: pd.DataFrame) -> None:
        fix = f"{_FILLED}, or" if self._data.replace and not self.filled else "So"
        raise UserError(
            f"The exported tokenizer would read {len(wrong):,} of {len(self._original.rows):,} rows otherwise than "
            f'{self._original.run} does, such as id "{wrong[self._data.id_column].iloc[0]}". Nothing was written. '
            f"{fix} {BUNDLE}."
        )


def passed_texts(rows: pd.DataFrame, parts: Sequence[Part], filled: bool) -> list[list[str]]:
    """What the caller of an export passes for each part."""
    cells = [zip(*(rows[column].tolist() for column in part.columns), strict=True) for part in parts]
    return [
        [part.render(each) if filled else each[0] for each in found] for part, found in zip(parts, cells, strict=True)
    ]


def model_arguments(
    tokenizer: Any, texts: list[list[str]], rows: pd.DataFrame, data: Data, names: Sequence[str]
) -> Inputs:
    tokens = tokenizer(*texts, padding=True, truncation=True)
    features = {"features": feature_values(rows, data).astype(np.float32)} if data.features else {}
    return {name: np.array(tokens[name], np.int64) for name in names} | features

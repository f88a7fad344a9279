"""A file's lines, whether it is plain, compressed or inside a zip."""

import bz2
import codecs
import gzip
import io
import lzma
import re
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import IO, Any
from zipfile import BadZipFile, ZipFile

import pyarrow as pa

from finetune.errors import UserError, suggest
from finetune.tables.cells import MOST_CHARACTERS, TOO_LONG

# Room for several texts at the limit, or for one whose every character JSON has escaped.
LONGEST_LINE = 12 * MOST_CHARACTERS
ENCODING_ADVICE = (
    "Name its encoding: data.encoding=cp1252 for most files saved on Windows, or utf-16 for Excel's Unicode text "
    "(in predict, the setting is encoding)."
)

_COMPRESSED: dict[str, Callable[[Path], Any]] = {
    ".gz": gzip.open,
    ".bz2": bz2.open,
    ".xz": lzma.open,
    ".zst": lambda path: pa.input_stream(path, compression="zstd", buffer_size=1 << 16),
}
# The first bytes of an emoji, or one of its two UTF-16 halves. No other encoding's ordinary text looks like either.
_HALF_AN_EMOJI = re.compile(rb"\xf0\x9f[\x80-\xbf]?|\xed[\xa0-\xbf][\x80-\xbf]")


def _mend_emoji(error: UnicodeError) -> tuple[str, int]:
    if isinstance(error, UnicodeDecodeError):
        if error.encoding == "utf-8" and (found := _HALF_AN_EMOJI.match(error.object, error.start)):
            return "\ufffd", found.end()
        if error.reason in ("illegal UTF-16 surrogate", "illegal encoding"):
            return "\ufffd", error.start + 2
    raise error


codecs.register_error("finetune.emoji", _mend_emoji)


@dataclass(frozen=True)
class TableFile:
    path: Path
    # Its name in the zip at `path`.
    member: str | None = None

    def __str__(self) -> str:
        return f"{self.path}#{self.member}" if self.member else str(self.path)

    @property
    def kind(self) -> str:
        """The suffix that tells its format."""
        name = PurePosixPath((self.member or self.path.name).lower())
        return (name.with_suffix("") if name.suffix in _COMPRESSED and not self.member else name).suffix

    @classmethod
    def in_zip(cls, path: Path, member: str | None) -> "TableFile":
        """The file that is named, or else the only one."""
        with cls(path)._undamaged(), ZipFile(path) as archive:
            # macOS adds hidden files of its own.
            files = [each for each in archive.infolist() if not re.search(r"(^|/)\.[^/]*$|/$", each.filename)]
        names = [each.filename for each in files]
        if any(each.flag_bits & 1 for each in files):
            raise UserError(f"{path} has a password. Unzip it first.")
        if not names:
            raise UserError(f"{path} is empty. Export it again.")
        if member is None and len(names) > 1:
            raise UserError(f'{path} holds several files. Name one, as in "{path}#{names[0]}". {suggest("", names)}')
        if member is not None and member not in names:
            raise UserError(f'{path} has no file "{member}". {suggest(member, names)}')
        return cls(path, member or names[0])

    @contextmanager
    def open(self) -> Iterator[IO[bytes]]:
        with self._undamaged():
            if self.member:
                with ZipFile(self.path) as archive, archive.open(self.member) as file:
                    yield file
            else:
                with _COMPRESSED.get(self.path.suffix.lower(), lambda path: path.open("rb"))(self.path) as file:
                    yield file

    @contextmanager
    def _undamaged(self) -> Iterator[None]:
        try:
            yield
        except (EOFError, zlib.error, lzma.LZMAError, BadZipFile):
            raise UserError(f"{self} is damaged or cut short. Copy it again.") from None
        except NotImplementedError:
            raise UserError(f"{self} is compressed in a way that Python cannot read. Unzip it first.") from None

    def lines(self, encoding: str, *, even: bool = False, advice: str = ENCODING_ADVICE) -> Iterator[str]:
        """Each with its own line end or, if `even`, with \\n."""
        try:
            codec = "utf-8-sig" if codecs.lookup(encoding).name == "utf-8" else encoding
            with self.open() as raw, io.TextIOWrapper(raw, codec, "finetune.emoji", None if even else "") as file:
                while line := file.readline(LONGEST_LINE):
                    if len(line) == LONGEST_LINE:
                        raise UserError(f"{self} has a line that is {TOO_LONG}")
                    yield line
        except LookupError:
            raise UserError(f'data.encoding: "{encoding}" is not an encoding. Try utf-8, cp1252 or utf-16.') from None
        except UnicodeError:
            raise UserError(f"{self} is not {encoding} text. {advice}") from None

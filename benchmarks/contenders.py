"""Who can be timed, and with which settings."""

from dataclasses import dataclass
from importlib.util import find_spec
from typing import Literal

from benchmarks.command import check_names

Family = Literal["ours", "plain", "stock", "tuned", "disentangled-flash", "flashdeberta", "liger", "unsloth"]
# The installs that only the benchmarks need.
_PACKAGES = {name: name for name in ("disentangled-flash", "flashdeberta", "unsloth")} | {"liger": "liger-kernel"}


@dataclass(frozen=True)
class Contender:
    """Only the fastest contender of a family stands for it."""

    name: str
    family: Family
    grouped: bool = False  # Batches hold texts of like length.
    single: bool = False  # One text a pass, accumulated to the batch size.
    compiled: bool = False

    @property
    def is_ours(self) -> bool:
        """`plain` is ours with `fast=off`."""
        return self.family in ("ours", "plain")

    @property
    def preload(self) -> str:
        """What its worker imports first. Unsloth patches transformers, and must come before it."""
        return "benchmarks.trial" if self.is_ours else "unsloth" if self.family == "unsloth" else "benchmarks.trainer"

    @property
    def process(self) -> str:
        """Contenders with the same value can share a worker."""
        return "trainer" if self.family in ("stock", "tuned") and not self.compiled else self.family

    def obstacle(self, gpu: bool) -> str | None:
        if (package := _PACKAGES.get(self.family)) and not find_spec(package.replace("-", "_")):
            return f"missing; pip install {package} to time it"
        return "needs a GPU" if self.family in ("flashdeberta", "liger", "unsloth") and not gpu else None


CONTENDERS = (
    Contender("ours", "ours"),
    Contender("plain", "plain"),
    Contender("stock", "stock"),
    Contender("tuned-grouped", "tuned", grouped=True),
    Contender("tuned-compiled", "tuned", grouped=True, compiled=True),
    Contender("tuned-single", "tuned", single=True),
    Contender("disentangled-flash-shuffled", "disentangled-flash"),
    Contender("disentangled-flash-grouped", "disentangled-flash", grouped=True),
    Contender("flashdeberta", "flashdeberta", grouped=True),
    Contender("liger", "liger", grouped=True),
    Contender("unsloth", "unsloth", grouped=True),
)
FAMILIES = tuple(dict.fromkeys(contender.family for contender in CONTENDERS))


def choose(names: list[str]) -> tuple[Contender, ...]:
    """The contenders that are named, or whose family is."""
    check_names("--contenders", names, list(dict.fromkeys([*FAMILIES, *(each.name for each in CONTENDERS)])))
    return tuple(each for each in CONTENDERS if each.name in names or each.family in names)

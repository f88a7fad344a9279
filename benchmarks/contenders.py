"""Who can be timed, and with which settings."""

from dataclasses import dataclass
from importlib.util import find_spec
from typing import Literal

from benchmarks.command import check_names

Family = Literal["ours", "stock", "tuned", "disentangled-flash", "flashdeberta"]


@dataclass(frozen=True)
class Contender:
    """Only the fastest contender of a family stands for it."""

    name: str
    family: Family
    grouped: bool = False  # Batches hold texts of like length.
    single: bool = False  # One text a pass, accumulated to the batch size.
    compiled: bool = False

    @property
    def package(self) -> str | None:
        """The benchmark-only install that it needs."""
        return self.family.replace("-", "_") if self.family in ("disentangled-flash", "flashdeberta") else None

    @property
    def process(self) -> str:
        """Contenders with the same value can share a worker."""
        return "trainer" if self.family in ("stock", "tuned") and not self.compiled else self.family

    def obstacle(self, gpu: bool) -> str | None:
        if self.package and not find_spec(self.package):
            return f"pip install {self.family} to time it"
        return "needs a GPU" if self.family == "flashdeberta" and not gpu else None


CONTENDERS = (
    Contender("ours", "ours"),
    Contender("stock", "stock"),
    Contender("tuned-grouped", "tuned", grouped=True),
    Contender("tuned-compiled", "tuned", grouped=True, compiled=True),
    Contender("tuned-single", "tuned", single=True),
    Contender("disentangled-flash-shuffled", "disentangled-flash"),
    Contender("disentangled-flash-grouped", "disentangled-flash", grouped=True),
    Contender("flashdeberta", "flashdeberta", grouped=True),
)
FAMILIES = tuple(dict.fromkeys(contender.family for contender in CONTENDERS))


def choose(names: list[str]) -> tuple[Contender, ...]:
    """The contenders that are named, or whose family is."""
    check_names("--contenders", names, list(dict.fromkeys([*FAMILIES, *(each.name for each in CONTENDERS)])))
    return tuple(each for each in CONTENDERS if each.name in names or each.family in names)

"""The cases that `scripts/gpu-check` measures, with their targets on an H100."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

from benchmarks.case import Card, Case, Job, Result, Texts, make_case
from benchmarks.results import fastest

Measure = Literal["stock", "liger", "fastest peer", "peak", "memory", "tokens a second", "GiB"]
_ESSAYS, _FULL = Texts(), Texts(80, full_length=True)
_PAIRS = Texts(5749, short=True)  # As many as STS-B trains on: the table's size decides whether layers compile.


@dataclass(frozen=True)
class Row:
    job: Job
    shape: str
    batch_size: int
    max_length: int
    steps: int
    contenders: tuple[str, ...]
    targets: dict[Measure, float]
    texts: Texts = _ESSAYS
    settings: tuple[str, ...] = ()
    one_pass: bool = False
    card: Card = "h100"

    def case(self, overrides: Sequence[str], scratch: Path, repeats: int, toy: bool = False) -> Case:
        length, shape, steps, texts = self.max_length, self.shape, self.steps, self.texts
        if toy:
            length, shape, steps = length // 32, f"toy-{shape.partition('-')[0]}", min(steps, 2)
            texts = replace(texts, count=80)
        settings = [*self.settings, f"train.batch_size={self.batch_size}", f"train.max_length={length}"]
        settings += [f"train.token_budget={self.batch_size * length}"] if self.one_pass else []
        sizes = {"steps": steps, "repeats": repeats}
        return make_case(self.job, [*settings, *overrides], scratch, shape=shape, texts=texts, card=self.card, **sizes)


def _decoder(shape: str, adapter: str, steps: int, targets: dict[Measure, float]) -> Row:
    settings = (f"adapter={adapter}", "pooling=last")
    return Row("train", shape, 8, 512, steps, ("ours", "liger", "unsloth"), targets, settings=settings)


_DEBERTA = "deberta-v3-large"
_SORTED_PEERS = ("tuned-grouped", "tuned-compiled", "disentangled-flash-grouped", "flashdeberta")
_ALL = ("ours", "stock", "tuned", "disentangled-flash", "flashdeberta")
_ON = ("fast=on",)  # These targets are for a long run, which repays every fast path. The others are for the defaults.
ROWS = {
    "1": Row("train", _DEBERTA, 8, 2048, 8, _ALL, {"stock": 4, "fastest peer": 2}, settings=_ON),
    "2": Row("train", _DEBERTA, 1, 2048, 24, ("ours", "stock"), {"stock": 5}, settings=_ON),
    "3": Row("train", _DEBERTA, 32, 2048, 8, ("ours",), {"peak": 0.35}, settings=_ON),
    "4": Row("train", _DEBERTA, 8, 2048, 1, ("ours", "stock"), {"memory": 1 / 3}, _FULL, _ON, one_pass=True),
    "5": Row("train", "roberta-large", 8, 512, 16, ("ours", "stock"), {"stock": 2}, settings=_ON),
    "6": Row("predict", _DEBERTA, 8, 1536, 10, ("ours", *_SORTED_PEERS), {"fastest peer": 2}, _FULL, _ON),
    "7": _decoder("qwen3-8b", "lora", 8, {"tokens a second": 18_500}),
    "8": _decoder("qwen3-8b", "qlora", 8, {"tokens a second": 17_000, "GiB": 26}),
    "9": _decoder("qwen3-8b", "fp8", 8, {"tokens a second": 26_000, "liger": 2}),
    "10": _decoder("qwen3-0.6b", "lora", 24, {"tokens a second": 75_000}),
    "11": Row("train", "modernbert-large", 8, 2048, 24, ("ours", "tuned-grouped"), {"tokens a second": 125_000}),
    "12": Row("train", _DEBERTA, 8, 2048, 24, ("ours",), {"tokens a second": 125_000}),
    "13": Row("train", _DEBERTA, 32, 512, 24, ("ours", "tuned-grouped"), {"tokens a second": 72_000}, _PAIRS),
    "14": Row("train", _DEBERTA, 8, 512, 24, ("ours",), {"tokens a second": 58_000}, card="t4"),
}


def judge(measure: Measure, target: float, results: dict[str, Result], share_of_peak: float | None) -> str:
    """What was measured, against the target."""
    ours, stock = results.get("ours", Result()), results.get("stock", Result())
    peer = fastest(results, measure if measure in ("stock", "liger") else None)
    if ours.speed and measure == "tokens a second":
        return f"{ours.speed:,.0f} tokens a second (target {target:,.0f}): {_met(ours.speed >= target)}"
    if ours.speed and measure == "GiB" and ours.memory:
        return f"{ours.memory / 2**30:.1f} GiB (target {target:g}): {_met(ours.memory <= target * 2**30)}"
    if ours.speed and measure == "peak" and share_of_peak:
        return f"{share_of_peak:.1%} of the measured peak (target {target:.0%}): {_met(share_of_peak >= target)}"
    if ours.speed and measure == "memory" and ours.memory and stock.memory:
        ratio = ours.memory / stock.memory
        if stock.out_of_memory:
            verdict = "met" if ratio <= target else "undecided"
            return f"under {ratio:.2f} x the memory of stock, which ran out (target {target:.2f}): {verdict}"
        return f"{ratio:.2f} x the memory of stock (target {target:.2f}): {_met(ratio <= target)}"
    if ours.speed and measure in ("stock", "liger", "fastest peer") and peer:
        ratio = ours.speed / results[peer].speed
        text = f"{ratio:.2f} x {peer} (target {target:g} x {measure}): {_met(ratio >= target)}"
        missing = [name for name, result in results.items() if not result.speed]
        return f"{text}, without {', '.join(missing)}" if missing and measure == "fastest peer" else text
    return f"{measure}: not measured"


def _met(met: bool) -> str:
    return "met" if met else "MISSED"

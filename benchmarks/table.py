"""The cases that `scripts/gpu-check` measures, with their targets on an H100."""

from dataclasses import dataclass
from typing import Literal

from benchmarks.case import Job, Result
from benchmarks.contenders import FAMILIES
from benchmarks.results import fastest

Measure = Literal["stock", "fastest peer", "peak", "memory"]


@dataclass(frozen=True)
class Row:
    job: Job
    shape: str
    batch_size: int
    max_length: int
    steps: int
    contenders: tuple[str, ...]
    targets: dict[Measure, float]
    full_length: bool = False
    one_pass: bool = False


_DEBERTA = "deberta-v3-large"
_SORTED_PEERS = ("tuned-grouped", "tuned-compiled", "disentangled-flash-grouped", "flashdeberta")
ROWS = {
    "1": Row("train", _DEBERTA, 8, 2048, 8, FAMILIES, {"stock": 4, "fastest peer": 2}),
    "2": Row("train", _DEBERTA, 1, 2048, 24, ("ours", "stock"), {"stock": 5}),
    "3": Row("train", _DEBERTA, 32, 2048, 8, ("ours",), {"peak": 0.35}),
    "4": Row("train", _DEBERTA, 8, 2048, 1, ("ours", "stock"), {"memory": 1 / 3}, full_length=True, one_pass=True),
    "5": Row("train", "roberta-large", 8, 512, 16, ("ours", "stock"), {"stock": 2}),
    "6": Row("predict", _DEBERTA, 8, 1536, 10, ("ours", *_SORTED_PEERS), {"fastest peer": 2}, full_length=True),
}


def judge(measure: Measure, target: float, results: dict[str, Result], share_of_peak: float | None) -> str:
    """What was measured, against the target."""
    ours, stock = results.get("ours", Result()), results.get("stock", Result())
    peer = fastest(results, "stock" if measure == "stock" else None)
    if ours.speed and measure == "peak" and share_of_peak:
        return f"{share_of_peak:.1%} of the measured peak (target {target:.0%}): {_met(share_of_peak >= target)}"
    if ours.speed and measure == "memory" and ours.memory and stock.memory:
        ratio = ours.memory / stock.memory
        if stock.out_of_memory:
            verdict = "met" if ratio <= target else "undecided"
            return f"under {ratio:.2f} x the memory of stock, which ran out (target {target:.2f}): {verdict}"
        return f"{ratio:.2f} x the memory of stock (target {target:.2f}): {_met(ratio <= target)}"
    if ours.speed and measure in ("stock", "fastest peer") and peer:
        ratio = ours.speed / results[peer].speed
        text = f"{ratio:.2f} x {peer} (target {target:g} x {measure}): {_met(ratio >= target)}"
        missing = [name for name, result in results.items() if not result.speed]
        return f"{text}, without {', '.join(missing)}" if missing and measure == "fastest peer" else text
    return f"{measure}: not measured"


def _met(met: bool) -> str:
    return "met" if met else "MISSED"

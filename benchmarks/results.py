"""Prints results as they come, and keeps results.txt and results.json up to date."""

import statistics
import time
from dataclasses import asdict
from pathlib import Path
from typing import Any

from benchmarks.case import Case, Result
from benchmarks.contenders import CONTENDERS, Contender
from finetune.console import printable, say
from finetune.runs.files import write_json

FAMILY = {contender.name: contender.family for contender in CONTENDERS}


def fastest(results: dict[str, Result], family: str | None = None) -> str | None:
    """The name of the fastest contender that finished, in `family` or among all but ours."""
    names = [name for name in results if (FAMILY[name] == family if family else name != "ours") and results[name].speed]
    return max(names, key=lambda name: results[name].speed, default=None)


def gibibytes(size: float | None) -> str:
    return "" if size is None else f"{size / 2**30:.2f}"


class Results:
    def __init__(self, folder: Path, command: list[str]) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        self.folder, self.log = folder, folder / "workers.log"
        for file in (folder / "results.txt", self.log):
            file.write_text("")
        self.machine: dict[str, Any] = {}
        self._record: dict[str, Any] = {"arguments": command, "machine": self.machine, "cases": []}
        self._results: dict[str, Result] = {}
        self._start = time.monotonic()

    @property
    def elapsed(self) -> float:
        return time.monotonic() - self._start

    def say(self, text: str = "") -> None:
        say(text)
        with (self.folder / "results.txt").open("a", encoding="utf-8") as stream:
            print(printable(text), file=stream)

    def note(self, key: str, value: object) -> None:
        """Add to results.json."""
        self._record[key] = value
        write_json(self.folder / "results.json", self._record)

    def describe(self, machine: dict[str, Any]) -> None:
        self.machine |= machine

    def share_of_peak(self, result: Result) -> float | None:
        if not (result.flops and result.seconds):
            return None
        return float(result.flops / statistics.median(result.seconds) / self.machine["peak_flops"])

    def begin(self, case: Case) -> None:
        self._results = {}
        entry = {"job": case.job, "title": case.title, "steps": case.steps, "contenders": {}}
        self._record["cases"].append(entry)
        self.say(f"\n[{self.elapsed:.0f} s] {case.job}: {case.title}; {case.repeats} x {case.steps} steps")
        self.say(_line("", "tokens/s", "spread", "of peak", "GiB", "took", ""))

    def add(self, contender: Contender, result: Result) -> None:
        self._results[contender.name] = result
        share, seconds = self.share_of_peak(result), result.seconds
        entry = asdict(result) | {"tokens_per_second": result.speed, "share_of_peak": share}
        self._record["cases"][-1]["contenders"][contender.name] = entry
        self.note("cases", self._record["cases"])
        spread = f"{(max(seconds) - min(seconds)) / statistics.median(seconds):.0%}" if len(seconds) > 1 else "once"
        figures = (f"{result.speed:,.0f}", spread) if seconds else ("", "")
        memory = ">" * result.out_of_memory + gibibytes(result.memory)
        took = f"{result.wall:.0f} s" if result.wall else ""
        self.say(_line(contender.name, *figures, f"{share:.1%}" if share else "", memory, took, result.note))

    def conclude(self) -> None:
        """Our ratios to the best of each family, and our profile."""
        results, ratios = self._results, {}
        if not (ours := results.get("ours")) or not ours.speed:
            return
        for family in dict.fromkeys(FAMILY[name] for name in results if name != "ours"):
            if name := fastest(results, family):
                peer = results[name]
                speed, memory = ours.speed / peer.speed, (ours.memory or 0) / (peer.memory or 1)
                ratios[name] = {"speed": speed, "memory": memory}
                self.say(f"  ours is {speed:.2f} x as fast as {name}, in {memory:.2f} x its memory")
        self._record["cases"][-1]["ratios"] = ratios
        self.note("cases", self._record["cases"])
        if ours.profile:
            self.say(ours.profile)

    def finish(self) -> None:
        if machine := self.machine:
            versions = ", ".join(f"{name} {number}" for name, number in machine["versions"].items())
            peak = f"{machine['peak_flops'] / 1e12:.3g} TFLOP/s"
            self.say(f"\n{machine['device']}, {machine['precision']}, {versions}. Matrix-multiply peak: {peak}.")
        self.note("seconds", self.elapsed)
        self.say(f"Took {self.elapsed:.0f} s. The results and logs are in {self.folder}.")


def _line(name: str, speed: str, spread: str, share: str, memory: str, took: str, note: str) -> str:
    return f"  {name:27} {speed:>9} {spread:>6} {share:>7} {memory:>6} {took:>5}  {note}".rstrip()

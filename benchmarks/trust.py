"""How well intervals, novelty, slices, the list of label errors and `explain` do their jobs, and what they cost.

    scripts/bench trust runs/base holdout.csv --others sentences.csv:text
    scripts/bench trust --jobs times --rows 100,100000

The run has one text column, and the table holds labelled rows that it never saw. See docs/benchmarks.md.
"""

import argparse
import io
import json
import string
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from contextlib import redirect_stdout
from functools import cached_property, partial
from pathlib import Path
from typing import Any
from unittest.mock import patch

import numpy as np
import pandas as pd
from sklearn.metrics import roc_auc_score

import finetune
from benchmarks.case import Texts
from benchmarks.corpus import timed
from benchmarks.essays import essays
from benchmarks.shapes import save_shape
from finetune.data import tokenizer as tokens
from finetune.model.backbones.source import BackboneSource
from finetune.reporting.comparison import compare
from finetune.reporting.coverage import Coverage
from finetune.reporting.mistakes import MOST_DOUBTS, doubtful_labels
from finetune.reporting.scored import Scored
from finetune.reporting.slices import Slices
from finetune.trust.evidence import Evidence

JOBS = ("intervals", "novelty", "slices", "labels", "reasons", "times")


class Quality:
    def __init__(self, run: str, table: str, others: Sequence[str], explained: int) -> None:
        self.run, self.others, self.explained = finetune.load(run), others, explained
        self.rows, (self.text,) = pd.read_csv(table, dtype=str, keep_default_na=False), self.run.data.text_columns
        self.rows = self.rows[~Evidence(self.run).training_texts.holds(self.rows, self.run.data)].reset_index(drop=True)
        self.random = np.random.default_rng(0)

    @cached_property
    def scored(self) -> Scored:
        run, found = self.run, finetune.evaluate(self.run, self.rows)
        truth, predictions = run.task.labels(found.predictions), run.task.predictions(found.predictions)
        return Scored(run.task, run.task.metric(run.metric), run.data, self.rows, None, truth, predictions, predictions)

    def intervals(self) -> dict[str, Any]:
        intervals = Evidence(self.run).intervals
        ours, constant = (
            Coverage.on_new_rows(self.scored, each, 0.9).frame for each in (intervals, intervals.constant)
        )
        widths = {"width": ours["width"][0], "constant width": constant["width"][0]}
        scaled = {"targets whose widths vary": int(intervals.weights.any(1).sum())}
        return {"covered": dict(zip(ours["part"], ours["covered"], strict=True)), **widths, **scaled}

    def novelty(self) -> dict[str, Any]:
        """Made-up texts are as long as the real ones, so that length alone cannot tell them apart."""
        real, random = self.rows[self.text].tolist(), self.random
        words = [text.split() or [""] for text in real]
        letters = list(string.ascii_lowercase)
        odd = {
            "empty": ["", " "],
            "one word repeated": [f"{random.choice(each)} " * len(each) for each in words],
            "one phrase repeated": [" ".join(np.resize(each[:15], len(each))) for each in words],
            "random letters": [" ".join("".join(random.choice(letters, len(word))) for word in each) for each in words],
            "shuffled words": [" ".join(random.permutation(each)) for each in words],
        }
        for file, _, column in (each.rpartition(":") for each in self.others):
            odd[file] = texts = pd.read_csv(file, dtype=str, keep_default_na=False)[column].tolist()
            mean = np.mean([len(each) + 1 for each in texts])
            odd[f"{file}, joined"] = [" ".join(random.choice(texts, max(1, round(len(each) / mean)))) for each in real]
        fitting, novelty = timed(lambda: Evidence(self.run).novelty)
        seconds, usual = timed(lambda: novelty.percentiles(self.rows))
        found = {name: novelty.percentiles(pd.DataFrame({self.text: texts})) for name, texts in odd.items()}
        areas = {
            name: roc_auc_score([0] * len(usual) + [1] * len(each), [*usual, *each]) for name, each in found.items()
        }
        return {"AUC": areas, "real texts flagged": (usual >= 0.95).mean(), "seconds": seconds, "to set up": fitting}

    def slices(self) -> dict[str, Any]:
        """Each slice is a random fifth of the rows. The planted bias is a quarter of the labels' spread."""
        scored, count = self.scored, len(self.rows)
        chosen = {str(each): {"slice": self.random.choice(count, count // 5, replace=False)} for each in range(200)}

        def marked(found: Scored, columns: dict[str, dict[str, np.ndarray]]) -> float:
            return Slices.of(found, columns).frame.query("slice == 'slice'")["differs"].mean()

        def planted(rows: np.ndarray) -> Scored:
            truth = scored.truth.copy()
            truth[rows] -= scored.spreads / 4
            return Scored(scored.task, scored.metric, scored.data, self.rows, None, truth, *[scored.predictions] * 2)

        found = [marked(planted(each["slice"]), {"one": each}) for each in list(chosen.values())[:20]]
        return {"false alarms": marked(scored, chosen), "planted biases found": np.mean(found)}

    def labels(self) -> dict[str, Any]:
        """Two probes are fitted again on the run's rows, with 5% of them corrupted, five times over."""
        run, targets = self.run, self.run.task.targets
        given = {"task": run.task.name, "id": run.data.id, "model.backbone": run.config["model"]["backbone"]}
        found: dict[str, list[tuple[int, int, int]]] = {}
        for kind in ["one label set to any other value", "labels taken from another row"] * 5:
            rows, labels = run.rows.drop(columns="fold"), run.rows[targets].to_numpy().copy()
            for row in self.random.choice(len(rows), len(rows) // 20, replace=False):
                if kind.startswith("one"):
                    column = self.random.integers(len(targets))
                    labels[row, column] = self.random.choice(np.setdiff1d(rows[targets[column]], labels[row, column]))
                else:
                    labels[row] = rows[targets].to_numpy()[self.random.integers(len(rows))]
            wrong = (labels != rows[targets].to_numpy()).any(1)
            rows[targets] = labels
            with tempfile.TemporaryDirectory() as scratch:
                fit = partial(finetune.probe, rows, self.text, targets, **given)
                runs = [fit(out=f"{scratch}/{layer}", **{"embed.layers": layer}) for layer in (-1, -3)]
                comparison = compare(runs, None, None)
                doubts = doubtful_labels(comparison.best, [each.predictions for each in comparison.entries])
            listed = doubts["row"][:MOST_DOUBTS]
            found.setdefault(kind, []).append((len(listed), int(wrong[listed].sum()), int(wrong.sum())))
        totals = {kind: np.sum(each, axis=0) for kind, each in found.items()}
        return {
            kind: {"listed": n / 5, "precision": right / n, "recall": right / every}
            for kind, (n, right, every) in totals.items()
        }

    def reasons(self) -> dict[str, Any]:
        """How far each target's score moves when three sentences go, for several ways to pick them."""
        run, texts, outputs = self.run, self.rows[self.text][: self.explained].tolist(), self.run.task.outputs
        seconds, effects = timed(lambda: run.explain(texts))
        drops: dict[str, list[np.ndarray]] = {
            "highest": [],
            "largest either way": [],
            "stronger side": [],
            "random": [],
        }
        foreseen = []
        for number, own in effects.groupby("id"):
            if len(own) < 6:
                continue
            text, values = texts[int(number)], own[outputs].to_numpy()
            ends = np.sort(values, axis=0)
            side = np.sign(ends[-3:].sum(0) + ends[:3].sum(0))
            picks = [
                each for sizes in (values, abs(values), side * values) for each in np.argsort(-sizes, axis=0)[:3].T
            ]
            chance = [self.random.choice(len(own), 3, replace=False) for _ in range(6)]
            versions = [_without(text, own[["start", "end"]].to_numpy()[each]) for each in picks + chance]
            scores = run.predict([text, *versions])[outputs].to_numpy()
            *ranked, any_three = np.split(scores[0] - scores[1:], len(outputs) * np.arange(1, 4))
            for name, each in zip(drops, [*map(np.diagonal, ranked), any_three], strict=True):
                drops[name].append(each)
            foreseen.append([values[each].sum(0) for each in chance])
        sizes = {name: np.mean(np.abs(each)) for name, each in drops.items()}
        return {
            "size of the move": sizes,
            "over random": {name: size / sizes["random"] for name, size in sizes.items() if name != "random"},
            "signed drop": {name: np.mean(drops[name]) for name in ("highest", "random")},
            "correlation of three effects' sum with the move": np.corrcoef(
                np.ravel(foreseen), np.ravel(drops["random"])
            )[0, 1],
            "texts": len(foreseen),
            "sentences": len(effects),
            "seconds": seconds,
        }


def _without(text: str, sentences: np.ndarray) -> str:
    for start, end in sorted(sentences.tolist(), reverse=True):
        text = text[:start] + text[end:].lstrip(" ")
    return text


def times(count: int, scratch: Path) -> dict[str, dict[str, float]]:
    """Seconds for each command, on a run and a table of so many rows with three short sentences each."""
    save_shape(scratch / "backbone", "toy-roberta", None)
    tokenizer, random = BackboneSource(scratch / "backbone").tokenizer, np.random.default_rng(0)
    words = essays(tokenizer, Texts(6 * count, short=True), length=10)["text"].str.replace(r"\.\s*", " ", regex=True)
    sentences = words.str.strip().to_numpy().reshape(-1, 3)
    rows = pd.DataFrame({"id": range(2 * count), "text": [". ".join(each) + "." for each in sentences]})
    rows = rows.assign(**{name: random.integers(1, 6, 2 * count) for name in ("score", "r1", "r2", "source")})
    rows[:count].to_csv(train := scratch / "train.csv", index=False)
    rows[count:].to_csv(new := scratch / "new.csv", index=False)
    settings = {"model.backbone": scratch / "backbone", "cv.folds": 2, "train.epochs": 1, "train.batch_size": 256}
    run = finetune.train(train, "text", "score", id="id", out=scratch / "run", **settings).path
    checks, given = ["by=source", "raters=[r1,r2]", f"output={scratch}/a.html"], [f"run={run}", f"input={new}"]
    commands = {
        "predict": ["predict", *given, f"output={scratch}/a.csv"],
        "predict, interval and novelty": ["predict", *given, f"output={scratch}/b.csv", "interval=0.9", "novelty=true"],
        "evaluate": ["evaluate", *given],
        "evaluate, with a page, by and raters": ["evaluate", *given, *checks],
        "explain": ["explain", *given, f"output={scratch}/c.csv"],
        "report": ["report", f"runs={run}", f"output={scratch}/b.html"],
        "report, by and raters": ["report", f"runs={run}", f"data={train}", *checks],
        "export": ["export", f"run={run}"],
    }
    found = {}
    for name, (command, *words) in commands.items():
        outs = [[f"out={scratch}/bundle-{each}"] * (command == "export") for each in range(2)]
        shell = [sys.executable, "-m", "finetune", command, *words, *outs[0]]
        found[name] = {"CLI": timed(partial(subprocess.run, shell, check=True, stdout=subprocess.DEVNULL))[0]}
        with patch.object(tokens, "CACHE", tokens.TokenCache()):
            found[name]["Python"] = timed(partial(getattr(finetune, command), overrides=[*words, *outs[1]]))[0]
    return found


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("run", nargs="?")
    parser.add_argument("table", nargs="?")
    parser.add_argument("--jobs", type=lambda text: text.split(","), default=JOBS[:-1], help=",".join(JOBS))
    parser.add_argument("--others", action="append", default=[], metavar="FILE:COLUMN", help="texts of another kind")
    parser.add_argument("--explained", type=int, default=40, help="how many texts `reasons` takes")
    parser.add_argument("--rows", default="100,100000", help="the sizes that `times` takes")
    options = parser.parse_args(arguments)
    if unknown := set(options.jobs) - set(JOBS):
        parser.error(f"there is no job {unknown.pop()}")
    if (jobs := [job for job in options.jobs if job != "times"]) and not options.table:
        parser.error("name a run and a table")
    found: dict[str, Any] = {}
    with redirect_stdout(io.StringIO()):
        if jobs:
            quality = Quality(options.run, options.table, options.others, options.explained)
            found = {job: getattr(quality, job)() for job in jobs}
        for count in map(int, options.rows.split(",")) if "times" in options.jobs else ():
            with tempfile.TemporaryDirectory() as scratch:
                found[f"seconds for {count:,} rows"] = times(count, Path(scratch))
    print(json.dumps(found, indent=2))


if __name__ == "__main__":
    main()

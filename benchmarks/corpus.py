"""How long `finetune predict` takes on generated essays, and a loaded run on one short text.

    scripts/bench corpus --shape deberta-v3-base --rows 90000 --jobs command,short
    scripts/bench corpus --shape minilm --tokenizer sentence-transformers/all-MiniLM-L6-v2 --jobs overlap

`overlap` needs no GPU. It times the four stages apart, and then together, with a model that only waits.
"""

import argparse
import io
import json
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, redirect_stdout
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
from transformers import AutoModel

import finetune
from benchmarks.case import TARGETS, Texts
from benchmarks.essays import essays
from benchmarks.shapes import SHAPES, save_shape
from finetune.config.outputs import PredictConfig
from finetune.data import tokenizer as tokens
from finetune.data.batch import PackedBatch
from finetune.inference.stages import PART_CHARACTERS, Stages
from finetune.model.backbones.source import BackboneSource, quiet_transformers
from finetune.model.regressor import Regressor
from finetune.runs.run import Run
from finetune.runtime.device import LARGEST_PASS, default_device
from finetune.tables.writers import writer_for

JOBS = ("overlap", "command", "short")
# About as many as a base model's pass launches. Each gives up Python's lock, and has to win it back.
_OPERATIONS = 300


def timed(work: Callable[[], Any]) -> tuple[float, Any]:
    began = time.perf_counter()
    result = work()
    return time.perf_counter() - began, result


def make_inputs(scratch: Path, shape: str, tokenizer: str | None, rows: int) -> tuple[Path, Path]:
    """A run of one model that was trained for one step, and a CSV file of essays."""
    save_shape(scratch / "backbone", shape, tokenizer)
    table = essays(BackboneSource(scratch / "backbone").tokenizer, Texts(max(rows, 4)))
    table[["text"]][:rows].to_csv(scratch / "essays.csv", index_label="id")
    settings = {"model.backbone": scratch / "backbone", "cv.folds": 0, "train.epochs": 1, "train.max_length": 512}
    finetune.train(table[:4].assign(id=range(4)), "text", TARGETS, id="id", out=scratch / "run", **settings)
    return scratch / "run", scratch / "essays.csv"


@contextmanager
def waiting_model(seconds_a_token: float) -> Iterator[None]:
    """Passes and parts are of a GPU's size. A pass builds its real batch, launches empty operations, and waits."""

    def wait(regressor: Regressor, batch: PackedBatch) -> torch.Tensor:
        done, result = (
            time.perf_counter() + len(batch.ids) * seconds_a_token,
            torch.zeros(len(batch.rows), len(TARGETS)),
        )
        for _ in range(_OPERATIONS):
            result.neg_()
        time.sleep(max(0.0, done - time.perf_counter()))
        return result

    with (
        patch.object(Regressor, "predict", wait),
        patch.dict(PART_CHARACTERS, cpu=PART_CHARACTERS["cuda"]),
        patch.dict(LARGEST_PASS, cpu=LARGEST_PASS["cuda"]),
    ):
        yield


def overlap(run: Path, source: Path, shares: Sequence[float] = (1.5, 0.5)) -> list[dict[str, float]]:
    """Seconds for each stage alone and for the whole job, with a model that waits each share of tokenising's time."""
    output, results = source.with_name("scores.csv"), []
    with waiting_model(0), patch.object(tokens, "CACHE", tokens.TokenCache()):
        stages = Stages(Run(run), PredictConfig())
        reading, chunks = timed(lambda: list(stages.read(source)))
        stages.scoring.prepare(chunks[0].take(slice(1)))()  # Loads the tokenizer and the model.
        tokenising, prepared = timed(lambda: [stages.scoring.prepare(chunk) for chunk in chunks])
        counts: list[int] = []
        predict = Regressor.predict
        with patch.object(
            Regressor, "predict", lambda own, batch: counts.append(len(batch.ids)) or predict(own, batch)
        ):
            frames = [pending() for pending in prepared]
    writing, _ = timed(lambda: writer_for(output)(frames, source.with_name("apart.csv")))
    for share in shares:
        with waiting_model(share * tokenising / sum(counts)), patch.object(tokens, "CACHE", tokens.TokenCache()):
            scoring, _ = timed(lambda: [pending() for pending in prepared])
            whole, _ = timed(lambda: finetune.predict(run, source, output=output))
        apart = {"read": reading, "tokenise": tokenising, "score": scoring, "write": writing}
        results.append(apart | {"whole job": whole, "over the slowest stage": whole / max(apart.values())})
    return results


def command(run: Path, source: Path) -> dict[str, float]:
    """Seconds for the whole command, with its start-up."""
    arguments = ["predict", f"run={run}", f"input={source}", f"output={source.with_name('scores.csv')}"]
    seconds, _ = timed(lambda: subprocess.run([sys.executable, "-m", "finetune", *arguments], check=True, stdout=2))
    return {"seconds": seconds}


def short(run: Path, calls: int = 150) -> dict[str, float]:
    """Median milliseconds for one sentence: through a loaded run, and through transformers from ready tokens."""
    folder, device = run / "full-0" / "backbone", default_device()
    tokenizer, loaded = BackboneSource(folder).tokenizer, finetune.load(run)
    text = essays(tokenizer, Texts(1, short=True), length=27)["text"][0]
    ids = torch.tensor([tokenizer(text)["input_ids"]], device=device)
    with quiet_transformers():
        model = AutoModel.from_pretrained(folder, dtype=torch.float32).to(device).eval()

    @torch.inference_mode()
    def bare() -> float:
        return float(model(input_ids=ids).last_hidden_state[0, 0, 0])

    pairs = [(timed(lambda: loaded.predict([text]))[0], timed(bare)[0]) for _ in range(10 + calls)][10:]
    ours, theirs = (1000 * statistics.median(each) for each in zip(*pairs, strict=True))
    return {"loaded run, ms": ours, "bare forward pass, ms": theirs, "ratio": ours / theirs}


def measure(shape: str, tokenizer: str | None, rows: int, jobs: Sequence[str] = JOBS) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as scratch, redirect_stdout(io.StringIO()):
        run, source = make_inputs(Path(scratch), shape, tokenizer, rows)
        work = {"overlap": lambda: overlap(run, source), "command": lambda: command(run, source)}
        return {job: (work | {"short": lambda: short(run)})[job]() for job in jobs}


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--shape", choices=SHAPES, default="deberta-v3-base")
    parser.add_argument("--tokenizer", help="a folder or a Hub name; by default, a made-up one that is quicker")
    parser.add_argument("--rows", type=int, default=90_000)
    parser.add_argument("--jobs", type=lambda text: text.split(","), default=JOBS, help=",".join(JOBS))
    options = parser.parse_args(arguments)
    if unknown := set(options.jobs) - set(JOBS):
        parser.error(f"there is no job {unknown.pop()}")
    print(json.dumps(measure(options.shape, options.tokenizer, options.rows, options.jobs), indent=2))


if __name__ == "__main__":
    main()

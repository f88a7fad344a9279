"""How well and how fast a run's ONNX exports score a labelled table on this CPU, beside sentence-transformers.

    scripts/bench exports runs/stsb dev.csv --work exports --prepare   # Export, and score every row.
    scripts/bench exports runs/stsb dev.csv --work exports --rows 500  # Time them.

The run has one model that reads a pair of texts. Times include tokenising.
"""

import argparse
import sys
import time
from collections.abc import Callable
from importlib.util import find_spec
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np
import onnxruntime
import torch
from tokenizers import Tokenizer

import finetune
from finetune.console import show_table
from finetune.model.backbones.source import quiet_transformers
from finetune.tables.rows import load_rows

Pairs = list[tuple[str, str]]
Scorer = Callable[[Pairs, int], np.ndarray]

RIVAL = "CrossEncoder, fp32"
_FIELDS = {"input_ids": "ids", "attention_mask": "attention_mask", "token_type_ids": "type_ids"}


def graph_scorer(folder: Path, names: list[str], call: Callable[[dict[str, np.ndarray]], Any]) -> Scorer:
    """Batches hold pairs of similar length, as CrossEncoder's do."""
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.encode_special_tokens, pad = True, tokenizer.padding["pad_id"]
    tokenizer.no_padding()

    def score(pairs: Pairs, batch_size: int) -> np.ndarray:
        tokens, scores = tokenizer.encode_batch(pairs), np.empty(len(pairs))
        order = np.argsort([-len(each) for each in tokens])
        for rows in np.split(order, range(batch_size, len(order), batch_size)):
            batch = [tokens[row] for row in rows]
            for each in batch:
                each.pad(len(batch[0]), pad_id=pad)
            scores[rows] = call({name: np.array([getattr(each, _FIELDS[name]) for each in batch]) for name in names})[
                0
            ][:, 0]
        return scores

    return score


def onnx_runtime(folder: Path) -> Scorer:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    # Otherwise its idle threads keep the cores from the contender that runs next.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    session = onnxruntime.InferenceSession(folder / "model.onnx", options)
    return graph_scorer(folder, [each.name for each in session.get_inputs()], lambda inputs: session.run(None, inputs))


def open_vino(folder: Path) -> Scorer:
    sys.modules["openvino.tools.ovc"] = None  # Its converter reports each import to its makers.
    import openvino

    model = openvino.Core().compile_model(
        folder / "model.onnx", "CPU", {"INFERENCE_NUM_THREADS": torch.get_num_threads()}
    )
    return graph_scorer(folder, [each.any_name for each in model.inputs], model)


def cross_encoder(backbone: Path) -> Scorer:
    """The run's backbone under an untrained stock head, which costs what a trained one does."""
    from sentence_transformers import CrossEncoder

    with quiet_transformers():
        model = CrossEncoder(str(backbone), num_labels=1, max_length=512, device="cpu")
    assert next(model.parameters()).dtype == torch.float32
    return lambda pairs, batch_size: model.predict(pairs, batch_size=batch_size, show_progress_bar=False)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("run")
    parser.add_argument("table")
    parser.add_argument("--work", type=Path, required=True, help="where the exports are kept between calls")
    parser.add_argument("--prepare", action="store_true", help="give each export's Pearson score, and time nothing")
    parser.add_argument("--rows", type=int, help="time a seeded sample of this many rows")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--batch-sizes", type=int, nargs="+", default=[32])
    parser.add_argument("--only-int8", action="store_true", help="leave out the float32 export")
    options = parser.parse_args()

    run = finetune.load(options.run)
    rows = load_rows(options.table, run.data, labels="required")
    rows = rows.sample(options.rows, random_state=0) if options.rows else rows
    pairs = list(map(tuple, rows[run.data.text].to_numpy()))
    scorers: dict[str, Scorer] = {}
    for kind in ["int8"] if options.only_int8 else ["fp32", "int8"]:
        folder = finetune.export(run, format="onnx", int8=kind == "int8", out=options.work / kind)
        scorers[f"ONNX Runtime, {kind}"] = onnx_runtime(folder)
    if find_spec("openvino"):
        scorers["OpenVINO, int8"] = open_vino(folder)

    if options.prepare:
        target = run.data.targets[0]
        scores = {"predict": run.predict(rows)[target].to_numpy()} | {
            name: each(pairs, 32) for name, each in scorers.items()
        }
        table = [
            (name, np.corrcoef(each, rows[target])[0, 1], f"{abs(each - scores['predict']).max():.2g}")
            for name, each in scores.items()
        ]
        show_table(["", "Pearson", "largest difference"], table)
        return

    scorers = {RIVAL: cross_encoder(run.path / run.predicting_models[0] / "backbone")} | scorers
    seconds: dict[tuple[str, int], list[float]] = {(name, size): [] for name in scorers for size in options.batch_sizes}
    for scorer in scorers.values():
        scorer(pairs[:32], 32)
    for _ in range(options.repeats):  # In turns, so that a slow spell of the machine falls on all.
        for (name, size), laps in seconds.items():
            began = time.perf_counter()
            scorers[name](pairs, size)
            laps.append(time.perf_counter() - began)
    best = min(median(seconds[RIVAL, size]) for size in options.batch_sizes)
    table = [
        (
            name,
            size,
            f"{len(pairs) / median(laps):,.1f}",
            f"{best / median(laps):.2f}",
            f"{max(laps) / min(laps) - 1:.0%}",
        )
        for (name, size), laps in seconds.items()
    ]
    show_table(
        [f"{torch.get_num_threads()} threads", "batch", "pairs a second", "times CrossEncoder's best", "range"], table
    )


if __name__ == "__main__":
    main()

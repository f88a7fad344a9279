"""What a run would cost, and `dry_run=true`, which also says what is odd in the data. It writes nothing."""

import shutil
import time
from datetime import timedelta
from itertools import islice

import numpy as np
import pandas as pd
import torch

from finetune.config.training import TrainConfig
from finetune.console import say, show_table, size
from finetune.errors import user_path
from finetune.model.backbones.source import BackboneSource
from finetune.runs.results import peak_memory
from finetune.runtime.processes import Processes
from finetune.training.engine import Engine
from finetune.training.job import Job
from finetune.training.memory import Footprint, adapter_size
from finetune.training.teachers import TrainingTables

_SECONDS_OF_STEPS = 10
_PASSES = 4
# Cutting texts to fewer tokens than this is no way to fit a card.
_SHORTEST = 32

_TOKENIZER_BYTES_A_WORD = 64


def dry_run(job: Job, processes: Processes) -> None:
    _report_rows(job.tables)
    _report_cuts(job)
    if card_gb := job.config.train.card_gb:
        _report_fit(job, card_gb)
    else:
        _report_costs(job, processes)
    say("This was a dry run: nothing was written.")


def _report_rows(tables: TrainingTables) -> None:
    keys = pd.Series(tables.copies)
    conflicts = (pd.DataFrame(tables.labels).groupby(keys).nunique() > 1).any(axis=1).sum()
    repeats = keys.duplicated().sum()
    say(f"Duplicates: {repeats:,} rows repeat an earlier text; {conflicts:,} texts have labels that differ.")
    if tables.test is not None:
        training, test = tables.copies_in(tables.test)
        say(f"Test texts that are also training texts: {np.isin(test, training).sum():,}.")
    missing = zip(tables.task.outputs, np.isnan(tables.labels).sum(0), strict=True)
    say(f"Missing labels: {', '.join(f'{name} {count:,}' for name, count in missing)}.")
    folds = pd.DataFrame(tables.labels).groupby(tables.folds)
    rows = zip(folds.size().items(), folds.mean().to_numpy().tolist(), strict=True)
    show_table(
        ["fold", "rows", *(f"mean {name}" for name in tables.task.outputs)], [[*fold, *means] for fold, means in rows]
    )


def _report_cuts(job: Job) -> None:
    encoded = job.training.encoded
    for part, lost in zip(encoded.parts, encoded.lost[: job.table_texts(job.training)].T, strict=True):
        if lost.any():
            share, median = (lost > 0).mean(), np.median(lost[lost > 0])
            say(f'Truncation cuts "{part}" in {share:.1%} of rows, by a median of {median:,.0f} tokens.')
    if encoded.cut.any():
        say(f"A cut input ends: ...{encoded.decode(int(encoded.cut.argmax()), job.source.tokenizer)[-160:]}")


def _report_fit(job: Job, card_gb: float) -> None:
    config, source, costs, card = job.config, job.source, job.training.costs, card_gb * 1e9
    batch, longest = int(np.sort(costs)[-config.train.batch_size :].sum()), int(costs.max())
    words = np.count_nonzero(np.bincount(job.training.encoded.ids))
    chosen = "qlora" if source.quantized else config.adapter.kind
    rows, verdicts, lengths = [], {}, {}
    for kind in ["qlora"] if source.quantized else ["none", "lora", "fp8", "qlora"]:
        footprint = Footprint(config, source, kind, int(words))
        verdicts[kind], lengths[kind] = footprint.verdict(card, batch, longest), footprint.longest_text(card, longest)
        shorter = f"fits up to train.max_length={lengths[kind]}" if lengths[kind] >= _SHORTEST else "does not fit"
        whole_batch, one_text = footprint.peak(batch, longest), footprint.peak(longest, longest)
        checkpointed = footprint.peak(longest, longest, checkpointing=True)
        sizes = map(size, (footprint.held, whole_batch, one_text, checkpointed))
        rows.append([kind, *sizes, verdicts[kind] or shorter])
    precision = "half precision" if config.train.precision == "auto" else config.train.precision
    say(f"GPU memory in {precision}, for a largest batch of {batch:,} tokens and a longest text of {longest:,}:")
    show_table(["adapter", "at rest", "whole batch", "one text", "checkpointed", f"on {card_gb:g} GB"], rows)
    subject = f"On a card of {card_gb:g} GB, {source.name} with adapter={chosen}"
    if verdicts[chosen]:
        say(f"{subject} {verdicts[chosen]}. Training splits batches and turns checkpointing on when it must.")
        return
    fixes = [f"adapter={kind}" for kind, verdict in verdicts.items() if verdict]
    if lengths[chosen] >= _SHORTEST:
        fixes.append(f"train.max_length={lengths[chosen]}")
    if not fixes and lengths["qlora"] >= _SHORTEST:
        fixes.append(f"adapter=qlora train.max_length={lengths['qlora']}")
    say(f"{subject} does not fit. It would with {' or '.join(fixes) or 'a larger card or a smaller backbone'}.")


def _report_costs(job: Job, processes: Processes) -> None:
    config, splits, costs = job.config, job.tables.chosen, job.training.costs
    split, began = splits[0], time.perf_counter()
    engine = job.engine(splits, processes)
    engine.begin(job.labels(split, None), split.seed)
    largest = split.train[np.argsort(-costs[split.train])[: config.train.batch_size]]
    engine.step(largest, 0, 0.0).item()
    set_up = time.perf_counter() - began
    say(f"The largest batch, {costs[largest].sum():,} tokens, runs with a token budget of {engine.gradients.budget:,}.")

    training_speed = _training_speed(job, engine)
    prediction_speed = _prediction_speed(job, engine)
    trained = predicted = 0
    for each in splits:
        steps = list(job.plan(each).steps())
        trained += sum(costs[step.rows].sum() * (1 + step.adversarial) for step in steps)
        predicted += job.validation.costs[each.validation].sum() * (1 + sum(step.evaluate for step in steps))
        predicted += job.test.costs.sum() if job.test else 0
    seconds = set_up + trained / training_speed + predicted / prediction_speed
    memory = torch.cuda.max_memory_allocated(job.compute.device) if job.compute.on_gpu else peak_memory()
    models = len(splits) * model_bytes(config, job.source)
    # A checkpoint holds the weights, AdamW's two averages, and any moving average or best weights, all in float32.
    copies = 3 + bool(config.train.ema) + (config.train.keep == "best")
    checkpoints = 2 * copies * 4 * engine.optimizer.size  # One stays until the next is whole.
    out = user_path(config.out or ".").absolute()
    free = shutil.disk_usage(next(each for each in (out, *out.parents) if each.exists())).free
    say(f"Time: about {timedelta(seconds=round(seconds))} for {len(splits)} models, at {training_speed:,.0f} tokens/s.")
    if job.tables.teachers:
        say("That leaves out the time that the teachers take to label the pool.")
    say(f"Memory: about {size(memory)} on the {'GPU' if job.compute.on_gpu else 'CPU'}.")
    say(f"Disk: {size(models)}, plus {size(checkpoints)} of checkpoints; {size(free)} is free.")


def _training_speed(job: Job, engine: Engine) -> float:
    """Tokens a second over real steps. They run twice on a GPU, since a step's first run may capture a graph."""
    split, began, taken = job.tables.chosen[0], time.perf_counter(), []
    order = np.random.default_rng(0).permutation(split.train)
    batch = job.config.train.batch_size
    for start in islice(range(0, len(order), batch), 30):
        taken.append(order[start : start + batch])
        engine.step(taken[-1], 0, 0.0).item()
        if engine.processes.any(time.perf_counter() - began > _SECONDS_OF_STEPS)[0]:
            break
    if job.compute.on_gpu:
        began = time.perf_counter()
        torch.stack([engine.step(rows, 0, 0.0) for rows in taken]).tolist()
    return float(sum(job.training.costs[rows].sum() for rows in taken) / (time.perf_counter() - began))


def _prediction_speed(job: Job, engine: Engine) -> float:
    """Tokens a second. Short texts must fill some passes, or a call's fixed cost would count as theirs."""
    order, costs = np.random.default_rng(0).permutation(len(job.tables.rows)), job.validation.costs
    filling = int(costs[order].cumsum().searchsorted(_PASSES * job.compute.inference_budget(job.source.width)))
    sample = order[: max(filling, 256 if job.compute.on_gpu else 16)]
    engine.predict(job.validation, sample[:1])
    began = time.perf_counter()
    engine.predict(job.validation, sample)
    return float(costs[sample].sum() / (time.perf_counter() - began))


def model_bytes(config: TrainConfig, source: BackboneSource) -> int:
    whole = sum(each.numel() for each in source.skeleton.parameters())
    values = whole if config.adapter.kind == "none" else adapter_size(config, source)
    return 4 * values + _TOKENIZER_BYTES_A_WORD * source.config.vocab_size


def disk_needed(config: TrainConfig) -> int:
    """Bytes that the finished run's models take."""
    models = config.cv.folds + config.cv.full_fits if config.cv.only is None else len(config.cv.only)
    return max(1, models) * model_bytes(config, BackboneSource(config.model.backbone))

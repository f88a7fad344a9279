"""The transformers Trainer: stock, tuned, or driving one of the public kernel libraries."""

from typing import Any

import numpy as np
import torch
from torch import nn
from transformers import (
    AutoConfig,
    AutoModelForSequenceClassification,
    DataCollatorWithPadding,
    Trainer,
    TrainerCallback,
    TrainingArguments,
)

from benchmarks.contenders import Contender
from benchmarks.kernels import PackedDisentangledFlash, check_liger_covers, flashdeberta_class, pack, unsloth_model
from benchmarks.stopwatch import Stopwatch
from benchmarks.workload import Workload
from finetune.model.adapters import four_bit_options, target_modules
from finetune.model.backbones.packed import Backbone

PREDICTION_TOKENS = 16_384  # Batch size does not change a prediction, so on a GPU a tuned peer gets this many.


class Peer:
    """With `shallow`, the model keeps one layer: enough to fill the compilers' caches, in little memory."""

    def __init__(self, contender: Contender, work: Workload, shallow: bool = False) -> None:
        self.contender, self.work = contender, work
        self.training, self.tuned = work.case.job == "train", contender.family != "stock"
        self.half_weights = self.tuned and not self.training and work.compute.dtype != torch.float32
        self.batch_size = 1 if contender.single else work.config.train.batch_size
        if self.tuned and not self.training and work.compute.on_gpu and not contender.single:
            self.batch_size = max(self.batch_size, int(PREDICTION_TOKENS / work.lengths.mean()))
        self.model = self._load(shallow)

    @property
    def note(self) -> str:
        if self.work.config.adapter.kind == "fp8":
            return "LoRA over half-precision weights"
        return f"batch {self.batch_size}, half-precision weights" if self.half_weights else ""

    def train(self, warm_up: np.ndarray, batches: np.ndarray, stopwatch: Stopwatch) -> None:
        """One epoch over the warm-up and then each repeat, with the clock read between them."""
        work = self.work
        rows = np.concatenate([warm_up, *[batches] * stopwatch.repeats]).ravel()
        labels = np.nan_to_num(
            (work.labels - np.nanmean(work.labels, axis=0)) / (np.nanstd(work.labels, axis=0) + 1e-9)
        )
        texts = [self._text(row) | {"labels": labels[row].tolist()} for row in rows]
        trainer = self._trainer(texts)
        trainer.add_callback(_Laps(stopwatch, len(warm_up), len(batches), work.tokens(batches)))
        if not np.isfinite(trainer.train().training_loss):
            raise FloatingPointError("the loss is not finite")

    def predict(self, warm_up: np.ndarray, batches: np.ndarray, stopwatch: Stopwatch) -> None:
        trainer = self._trainer(None)

        def texts(rows: np.ndarray) -> list[dict[str, Any]]:
            if self.contender.grouped:
                rows = rows[np.argsort(-self.work.lengths[rows], kind="stable")]
            return [self._text(row) for row in rows]

        if not np.isfinite(trainer.predict(texts(warm_up.ravel())).predictions).all():
            raise FloatingPointError("the predictions are not finite")
        timed = texts(batches.ravel())
        stopwatch.time(lambda: trainer.predict(timed), self.work.tokens(batches))

    def _text(self, row: int) -> dict[str, Any]:
        """The very tokens that we read, as the tokenizer would hand them over."""
        encoded = self.work.batcher.encoded
        span = slice(encoded.offsets[row], encoded.offsets[row + 1])
        ids = encoded.ids[span].tolist()
        text = {"input_ids": ids, "attention_mask": [1] * len(ids)}
        if "token_type_ids" in self.work.source.tokenizer.model_input_names:
            text["token_type_ids"] = encoded.arrays["type"][span].tolist()
        return text

    def _load(self, shallow: bool) -> nn.Module:
        work, family = self.work, self.contender.family
        source, adapter, compute = work.source, work.config.adapter, work.compute
        for_deberta = family in ("disentangled-flash", "flashdeberta")
        if for_deberta and source.config.model_type != "deberta-v2":
            raise NotImplementedError("it covers DeBERTa v2 and v3 only")
        if for_deberta and adapter.kind != "none":
            raise NotImplementedError("it is not timed with adapters")
        if family in ("liger", "unsloth") and not self.training:
            raise NotImplementedError("it is timed only in training")
        if family == "liger":
            check_liger_covers(source.config.model_type)
        if source.tokenizer.pad_token is None:
            source.tokenizer.pad_token = source.tokenizer.eos_token
        if family == "unsloth":
            return unsloth_model(work)
        changes = {"num_labels": work.labels.shape[1], "problem_type": "regression"}
        config = AutoConfig.from_pretrained(source.name, pad_token_id=source.tokenizer.pad_token_id, **changes)
        if self.tuned:
            config.update({key: 0.0 for key, rate in config.to_dict().items() if "drop" in key and type(rate) is float})
        # A frozen base needs no more precision than the products have.
        half = self.half_weights or (self.tuned and adapter.kind != "none")
        options: dict[str, Any] = {"dtype": compute.dtype if half else torch.float32}
        options |= {"device_map": {"": compute.device}} if source.is_decoder else {}
        config.use_cache = False
        options |= four_bit_options(compute) if adapter.kind == "qlora" else {}
        loader = flashdeberta_class() if family == "flashdeberta" else AutoModelForSequenceClassification
        model = source.read(loader, "weights", config=config, **options)

        layers = Backbone(model, source).layers
        if shallow and source.config.model_type in ("deberta", "deberta-v2", "bert", "roberta", "xlm-roberta"):
            del model.base_model.encoder.layer[1:]
        if adapter.kind != "none":
            from peft import LoraConfig, get_peft_model

            modules = target_modules(source, adapter.modules, 0)
            sizes = {"r": adapter.rank, "lora_alpha": adapter.alpha, "lora_dropout": adapter.dropout}
            model = get_peft_model(model, LoraConfig(task_type="SEQ_CLS", target_modules=modules, **sizes))
        if self.contender.compiled:
            # The Trainer's own switch compiles all the layers one by one, and again at the second length.
            for layer in layers:
                layer.compile(dynamic=True)
        if family == "disentangled-flash":
            model = model.to(compute.device).train(self.training)
            return PackedDisentangledFlash(model, inference=not self.training, dtype=compute.dtype)
        return model

    def _trainer(self, texts: Any) -> Any:
        work, compute = self.work, self.work.compute
        autocast = None if self.half_weights else compute.dtype
        arguments = TrainingArguments(
            output_dir=str(work.case.scratch / "trainer"),
            per_device_train_batch_size=self.batch_size,
            per_device_eval_batch_size=self.batch_size,
            gradient_accumulation_steps=work.config.train.batch_size if self.contender.single else 1,
            bf16=autocast == torch.bfloat16,
            fp16=autocast == torch.float16,
            use_cpu=not compute.on_gpu,
            num_train_epochs=1,
            train_sampling_strategy="sequential",  # The texts are already shuffled or grouped.
            save_strategy="no",
            report_to="none",
            disable_tqdm=True,
            logging_nan_inf_filter=not self.tuned,  # It waits for the GPU in every step.
            remove_unused_columns=False,
            use_liger_kernel=self.contender.family == "liger",
            # That kernel would put a language model's forward pass in place of the regressor's.
            liger_kernel_config={"fused_linear_cross_entropy": False},
        )
        # Matrix units want aligned lengths.
        multiple = 16 if self.tuned and compute.on_gpu else None
        collator: Any = DataCollatorWithPadding(work.source.tokenizer, pad_to_multiple_of=multiple)
        if self.contender.family == "disentangled-flash":
            collator = pack
        return Trainer(model=self.model, args=arguments, data_collator=collator, train_dataset=texts)


class _Laps(TrainerCallback):
    def __init__(self, stopwatch: Stopwatch, warm_steps: int, steps: int, tokens: int) -> None:
        self.stopwatch, self.warm_steps, self.steps, self.tokens = stopwatch, warm_steps, steps, tokens

    def on_step_end(self, args: Any, state: Any, control: Any, **others: Any) -> None:
        timed = state.global_step - self.warm_steps
        if timed == 0:
            self.stopwatch.start(self.tokens)
        elif timed > 0 and timed % self.steps == 0:
            self.stopwatch.lap()
            control.should_training_stop = self.stopwatch.done

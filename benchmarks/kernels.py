"""The public kernel libraries, each set up as its documentation's fastest figures were."""

from collections.abc import Callable
from itertools import accumulate, chain
from typing import Any

import torch
from torch import Tensor, nn

from benchmarks.workload import Workload
from finetune.model.adapters import target_modules


def check_liger_covers(model_type: str) -> None:
    """For a family that it does not know, Liger leaves the model as it is and raises nothing."""
    from liger_kernel.transformers.monkey_patch import MODEL_TYPE_TO_APPLY_LIGER_FN

    if model_type not in MODEL_TYPE_TO_APPLY_LIGER_FN:
        raise NotImplementedError(f"it has no kernels for {model_type}")


def unsloth_model(work: Workload) -> Any:
    """Unsloth's own classifier and adapter. It checkpoints by default, which is slower, so that follows our setting."""
    from unsloth import FastLanguageModel

    source, adapter = work.source, work.config.adapter
    if adapter.kind == "none" or not source.is_decoder:
        raise NotImplementedError("it is timed only on decoders with adapters")
    checkpointing = {"use_gradient_checkpointing": work.config.model.gradient_checkpointing and "unsloth"}
    model, _ = FastLanguageModel.from_pretrained(
        source.name,
        max_seq_length=work.case.max_length,
        dtype=work.compute.dtype,
        load_in_4bit=adapter.kind == "qlora",
        num_labels=work.labels.shape[1],
        **checkpointing,
    )
    model.config.update({"problem_type": "regression", "pad_token_id": source.tokenizer.pad_token_id})
    names = sorted({name.rpartition(".")[2] for name in target_modules(source, adapter.modules, 0)})
    sizes = {"r": adapter.rank, "lora_alpha": adapter.alpha, "lora_dropout": adapter.dropout}
    return FastLanguageModel.get_peft_model(model, target_modules=names, **sizes, **checkpointing)


def flashdeberta_class() -> Any:
    """It unpads inside attention by itself, and has no packed path for the rest of a layer."""
    from flashdeberta import FlashDebertaV2ForSequenceClassification

    return FlashDebertaV2ForSequenceClassification


def pack(texts: list[dict[str, Any]]) -> dict[str, Any]:
    """The collator for `PackedDisentangledFlash`. The lengths stay on the host, which saves it a synchronisation."""
    lengths = [len(text["input_ids"]) for text in texts]
    batch = {
        "input_ids": torch.tensor(list(chain.from_iterable(text["input_ids"] for text in texts))),
        "bounds": torch.tensor([0, *accumulate(lengths)], dtype=torch.int32),
        "lengths": lengths,
    }
    if "labels" in texts[0]:
        batch["labels"] = torch.tensor([text["labels"] for text in texts])
    return batch


class PackedDisentangledFlash(nn.Module):
    """A DeBERTa classifier on disentangled-flash's packed path, with no padding anywhere.

    Without a GPU it runs that package's PyTorch backend, which serves only to check this code.
    """

    def __init__(self, classifier: Any, *, inference: bool, dtype: torch.dtype) -> None:
        from disentangled_flash import DebertaV2OptimizedEncoder, optimize_deberta

        super().__init__()
        self.classifier = classifier
        optimize_deberta(
            classifier.deberta, backend="triton" if torch.cuda.is_available() else "torch", inference=inference
        )
        if not isinstance(classifier.deberta.encoder, DebertaV2OptimizedEncoder):
            raise RuntimeError("disentangled-flash has no kernel for this shape")
        if not inference:
            for layer in classifier.deberta.encoder.layer:
                attention = layer.attention.self
                attention.forward_packed = _cast_first(attention.forward_packed, dtype)

    def forward(
        self, input_ids: Tensor, bounds: Tensor, lengths: list[int], labels: Tensor | None = None
    ) -> dict[str, Tensor]:
        """input_ids: [tokens]; bounds: [texts + 1]; labels: [texts, targets]."""
        from disentangled_flash import PackedSequenceInfo

        deberta = self.classifier.deberta
        info = PackedSequenceInfo((0, *accumulate(lengths)), tuple(lengths), max(lengths))
        states = deberta.encoder.forward_packed(
            deberta.embeddings(input_ids[None])[0],
            bounds,
            info.max_seqlen,
            output_hidden_states=False,
            packed_info=info,
        ).last_hidden_state
        logits = self.classifier.classifier(self.classifier.pooler(states[bounds[:-1].long()][:, None]))
        if labels is None:
            return {"logits": logits}
        return {"loss": nn.functional.mse_loss(logits.float(), labels), "logits": logits}


def _cast_first(forward: Callable[..., Any], dtype: torch.dtype) -> Callable[..., Any]:
    """The package picks tile sizes by its input's type, which under autocast would get it the slower fp32 ones."""
    return lambda states, *others, **options: forward(states.to(dtype), *others, **options)

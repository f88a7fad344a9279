"""Cross-validated fine-tuning of transformers for scoring text. The functions are in `finetune.api`."""

from finetune.api import blend, export, load, predict, probe, report, rescore, stack, train
from finetune.errors import UserError

__version__ = "0.1.0"
__all__ = ["UserError", "blend", "export", "load", "predict", "probe", "report", "rescore", "stack", "train"]

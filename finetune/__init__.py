"""Cross-validated fine-tuning of transformers for scoring text. The functions are in `finetune.api`."""

from typing import TYPE_CHECKING, Any

from finetune.api import blend, evaluate, explain, export, load, predict, probe, refit, report, rescore, stack, train
from finetune.errors import UserError
from finetune.runtime.libraries import require_libraries

if TYPE_CHECKING:
    from finetune.inference.scorer import Scorer

__version__ = "0.3.0"
__all__ = [
    "Scorer",
    "UserError",
    "blend",
    "evaluate",
    "explain",
    "export",
    "load",
    "predict",
    "probe",
    "refit",
    "report",
    "rescore",
    "stack",
    "train",
]


def __getattr__(name: str) -> Any:
    if name != "Scorer":
        raise AttributeError(f"module 'finetune' has no attribute '{name}'")
    require_libraries()
    # It needs pandas, which `finetune --help` must not wait for.
    from finetune.inference.scorer import Scorer

    return Scorer

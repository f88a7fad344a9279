"""How a run is loaded for prediction."""

from dataclasses import dataclass

from finetune.config.train import Fast


@dataclass(frozen=True)
class PredictOptions:
    # Lets the run import a pooling class from outside finetune.
    trust_code: bool = False
    fast: Fast = "auto"
    # Keeps every model loaded between calls. Otherwise one is held at a time.
    resident: bool = True

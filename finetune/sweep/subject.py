"""What a sweep's scores depend on. It names the default folder, and tells one search from another."""

import json
from typing import Any

from finetune.config.deciding import deciding_settings
from finetune.config.parse import to_dict
from finetune.errors import UserError
from finetune.runs.folder import describe, flatten
from finetune.runs.prepare import prepare_rows
from finetune.runs.run import Run
from finetune.sweep.space import Choices, Space

# Outside a run's identity, where a fingerprint stands in for most of them, but scores depend on them.
_BY_NAME = ("model.backbone", "model.init_from", "pseudo.pool", "pseudo.teachers", "cv.only")


def describe_subject(config: Any, space: Space) -> dict[str, Any]:
    """`config` is any trial's. Reading its table here also reports a fault in it once, and not in every trial."""
    settings = flatten(to_dict(config))
    facts = flatten(deciding_settings(config))
    if not hasattr(config, "data"):
        if config.run is None:
            raise UserError("run is not set. Name the finished run to score again: run=runs/base")
        source = Run(config.run)
        facts |= {"metric": source.metric, "run": source.fingerprint}
    elif any(key.startswith(("data.", "cv.")) for key in space):
        facts["data.train"] = settings["data.train"]
    else:
        facts = describe(config, *prepare_rows(config.data, config.cv))
    facts |= {key: settings[key] for key in _BY_NAME if key in settings}
    ranges = {key: sorted(each.values) if isinstance(each, Choices) else repr(each) for key, each in space.items()}
    return json.loads(json.dumps(facts | ranges, sort_keys=True))

import logging

import peft
from transformers import AutoModel

from finetune.config.training import Adapter
from finetune.model.adapters import Lora
from finetune.model.backbones.source import BackboneSource
from tests import tiny


def test_plain_lora_says_nothing_of_four_bit_kernels(tmp_path, monkeypatch, caplog):
    """bitsandbytes warns once, as peft imports it, and only on some CPUs. So the warning is played here."""
    logger, adapt = logging.getLogger("bitsandbytes.backends.cpu.ops"), peft.get_peft_model

    def warn_and_adapt(*arguments):
        logger.warning("Failed to load CPU gemm_4bit_forward")
        return adapt(*arguments)

    monkeypatch.setattr(peft, "get_peft_model", warn_and_adapt)
    source = BackboneSource(tiny.save_backbone(tmp_path))
    Lora(AutoModel.from_pretrained(tmp_path), source, Adapter(kind="lora"), 0)
    logger.warning("Later warnings are heard")
    assert [each.message for each in caplog.records if each.name == logger.name] == ["Later warnings are heard"]

"""The entry point of `finetune export`."""

from finetune.exporting.command import export

__all__ = ["export"]

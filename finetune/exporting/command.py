"""`finetune export`: a folder that appears whole, and holds none of the user's rows."""

from pathlib import Path

from finetune.config.export import ExportConfig
from finetune.console import say, size
from finetune.errors import UserError, user_path
from finetune.exporting.integrity import holds_export, write_receipt
from finetune.exporting.offline import write_bundle
from finetune.launcher import is_main_process
from finetune.runs.files import atomic_folder
from finetune.runs.run import Run


def export(config: ExportConfig) -> Path:
    assert config.run is not None and config.out is not None
    run, out = Run(config.run), user_path(config.out)
    run.require_weights()
    if run.in_standard_format:
        raise UserError(f"{run} is already in format={run.kind}. Export the run that it was made from.")
    # Only settings that are in use, so that a new one leaves earlier exports as they are.
    settings = {key: value for key, value in vars(config).items() if value and key not in ("run", "out", "trust_code")}
    made_from = {"run": run.fingerprint} | settings
    if not is_main_process() or holds_export(out, made_from):
        say(f"{out} already holds this export.")
        return out
    _require_room(out)
    with atomic_folder(out.resolve()) as folder:
        if config.format == "bundle":
            lines = write_bundle(run, folder, out, config.half)
        else:
            from finetune.exporting.standard_formats import write_standard

            lines = write_standard(run, folder, out, config)
        write_receipt(folder, made_from)
    total = sum(path.stat().st_size for path in out.rglob("*") if path.is_file())
    say(f"Exported {run} to {out} ({size(total)}). To predict with it, paste this, also in README.md there:\n")
    say(lines)
    return out


def _require_room(out: Path) -> None:
    if out.exists() and (out.is_file() or any(out.iterdir())):
        raise UserError(f"{out} is not an empty folder. Nothing was changed. Choose another `out`.")
    if out.resolve() == Path.cwd() or out.is_mount():  # An export appears whole by taking the folder's place.
        raise UserError(f"{out} is the working folder or a mount point. Name a new one in it: out={out / 'bundle'}")

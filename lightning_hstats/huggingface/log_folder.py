"""Where the logs go, so that a Trainer does not upload them to the Hub with the rest of its ``output_dir``."""

import os
import time
from pathlib import Path
from typing import Any

from lightning_hstats.errors import warn
from lightning_hstats.outputs.console import say

_FOLDER = "_hstats"  # a Trainer uploads everything except for "_*" and "checkpoint-*"
_EARLIER_FOLDER = "hstats"  # until 0.3.0


def log_folder(trainer: Any, given: str | os.PathLike[str] | None) -> str | os.PathLike[str]:
    """Return the user's ``log_dir``, or else the default. Logs in the earlier default folder are moved there."""
    output_dir = Path(trainer.args.output_dir)
    if trainer.is_world_process_zero():
        if not given:
            _move_earlier_logs(output_dir)
        elif trainer.args.push_to_hub and _is_uploaded(Path(given), output_dir):
            warn(
                f"`log_dir` ({given}) contains training text, and will be pushed to the Hub with `output_dir`. To "
                "keep it private, omit `log_dir` or start the folder's name with an underscore."
            )
    return given or os.path.join(trainer.args.output_dir, _FOLDER)


def _move_earlier_logs(output_dir: Path) -> None:
    earlier, target = output_dir / _EARLIER_FOLDER, output_dir / _FOLDER
    try:
        if not any(earlier.glob("events.out.tfevents.*")):  # the folder is not ours
            return
        if target.exists():
            target /= time.strftime("earlier-%Y%m%d-%H%M%S")
        if earlier.is_symlink():  # a relative one would break in a deeper folder
            target.symlink_to(earlier.resolve())
            earlier.unlink()
        else:
            earlier.rename(target)
        say(f"HStats: moved {earlier} to {target}, so that `push_to_hub` does not publish its training text.")
    except OSError as error:
        warn(f"{earlier} contains training text, which `push_to_hub` would publish. It could not be moved: {error}.")


def _is_uploaded(folder: Path, output_dir: Path) -> bool:
    folder, output_dir = folder.resolve(), output_dir.resolve()
    return folder.is_relative_to(output_dir) and not str(folder.relative_to(output_dir)).startswith("_")

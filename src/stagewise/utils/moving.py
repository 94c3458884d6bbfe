"""Move finished files from a scratch folder into their destination, so that a full disk spoils no earlier file."""

import contextlib
import logging
import os
import shutil
from pathlib import Path

logger = logging.getLogger(__name__)


def move_files(scratch: Path, folder: Path) -> list[Path]:
    """Move every file under `scratch` to the same place under `folder`, and return the files' relative paths.

    Both folders must be on one file system. Each file is flushed to disk and gets the permissions of a new file.
    """
    names = sorted(path.relative_to(scratch) for path in scratch.rglob("*") if path.is_file())
    new_file = scratch / ".ordinary"
    new_file.touch()
    for name in names:
        with (scratch / name).open("rb") as stream:  # A network file system may report a full disk only now.
            os.fsync(stream.fileno())
        try:
            shutil.copymode(new_file, scratch / name)  # safetensors ignores the umask, and lets only the owner read.
        except OSError as error:
            logger.debug("Leaving the permissions of %s as they are: %s", folder / name, error)
    # Only a new name needs room on the disk. So new names go first, while every move can still be undone.
    replacing = [name for name in names if os.path.lexists(folder / name)]
    with contextlib.ExitStack() as undo:
        for name in names:
            if name not in replacing:
                (folder / name).parent.mkdir(parents=True, exist_ok=True)
                os.replace(scratch / name, folder / name)
                undo.callback(os.unlink, folder / name)
        undo.pop_all()
    for name in replacing:
        os.replace(scratch / name, folder / name)
    return names

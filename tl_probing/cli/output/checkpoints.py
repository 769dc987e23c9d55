"""The checkpoints from which an interrupted command resumes."""

import hashlib
import json
import shutil
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from filelock import FileLock, Timeout

from tl_probing.artifacts.distributed import is_main_process, run_on_main_rank, wait_for_all_ranks
from tl_probing.artifacts.files import remove_stale_directories


@contextmanager
def open_checkpoint_directory(output_directory: Path, run_settings: Any) -> Iterator[Path]:
    """Yield a directory for finished steps, which is deleted unless the block raises an exception.

    Args:
        output_directory: The checkpoints are in its subdirectory `unfinished`.
        run_settings: JSON data that determines the results. Only a run with equal settings finds the checkpoints.

    Raises:
        FileExistsError: Another command is running with the same settings and `output_directory`.
    """
    key = hashlib.sha256(json.dumps(run_settings, sort_keys=True).encode()).hexdigest()[:16]
    directory = output_directory / "unfinished" / key
    with ExitStack() as stack:
        run_on_main_rank(lambda: _lock_directory(directory, stack))
        if not is_main_process():
            # With a private copy, every rank finds the same checkpoints, however far ahead the main rank is.
            local_copy = Path(stack.enter_context(TemporaryDirectory()))
            shutil.copytree(directory, local_copy, dirs_exist_ok=True)
            wait_for_all_ranks()
            yield local_copy
            return
        wait_for_all_ranks()
        yield directory
        for checkpoint in list(directory.glob("*/")):
            shutil.rmtree(checkpoint)


def _remove_if_empty(directory: Path) -> None:
    if not any(directory.glob("*/")):
        shutil.rmtree(directory, ignore_errors=True)
    # Interrupted runs with other settings may still have checkpoints there.
    with suppress(OSError):
        directory.parent.rmdir()


def _lock_directory(directory: Path, stack: ExitStack) -> None:
    directory.mkdir(parents=True, exist_ok=True)
    try:
        stack.enter_context(FileLock(directory / ".lock", timeout=0))
    except Timeout:
        raise FileExistsError(f"--out {directory.parents[1]}: another command is running the same study.") from None
    stack.callback(_remove_if_empty, directory)
    remove_stale_directories(directory)

"""Assertions about collective operations, saving and checkpoints. Runs under torchrun with two ranks."""

import os
import sys
from pathlib import Path

import pytest
import torch

from tl_probing.artifacts.directory_format import read_object, write_object
from tl_probing.artifacts.distributed import (
    alone,
    get_world_size,
    map_across_ranks,
    process_device,
    run_on_all_ranks,
    wait_for_all_ranks,
)
from tl_probing.cli.output.checkpoints import open_checkpoint_directory
from tl_probing.cli.output.run import silence_non_main_ranks

rank = int(os.environ["RANK"])
directory = Path(sys.argv[1])
assert process_device() == "cpu" or torch.cuda.is_available()

results = list(map_across_ranks([2, 0, 3], lambda size: (rank, torch.full([size], size, dtype=torch.bfloat16))))
assert [(size, sender, values.tolist()) for size, (sender, values) in results] == [
    (2, 0, [2, 2]),
    (0, 1, []),
    (3, 0, [3, 3, 3]),
]

with pytest.raises(ValueError, match="invalid literal"):
    run_on_all_ranks(lambda: int("1x"[rank]))
with alone():
    assert get_world_size() == 1

for overwrite in (False, True):
    write_object({"overwrite": overwrite, "x": torch.ones(3)}, directory / "by both", overwrite=overwrite)
    assert read_object(directory / "by both")["overwrite"] == overwrite
    wait_for_all_ranks()
with pytest.raises(FileExistsError):
    write_object("another", directory / "by both")
if rank == 1:
    write_object(rank, directory / "by one")

with pytest.raises(KeyboardInterrupt), open_checkpoint_directory(directory / "out", "run") as checkpoint_directory:
    write_object(rank, checkpoint_directory / "part")
    raise KeyboardInterrupt
with silence_non_main_ranks(), open_checkpoint_directory(directory / "out", "run") as checkpoint_directory:
    assert read_object(checkpoint_directory / "part") == 0
    print("Written by", rank)

"""The files that a command writes to `--out`."""

"""Input size limits. They are checked before parsing, so that a larger input cannot exhaust memory."""

MAX_FILE_BYTES = 1_000_000_000
MAX_ROWS = 10_000_000
MAX_CELLS = 200_000_000
MAX_TEXT_CHARACTERS = 2_000_000
MAX_CLASSES = 10_000
MAX_GRAPH_NODES = 5_000


def require_within(count: int, limit: int, subject: str, unit: str, remedy: str) -> None:
    """Raise `ValueError` if `count` exceeds `limit`. The other arguments are parts of the message."""
    if count > limit:
        raise ValueError(f"{subject} has {count:,} {unit}, and the limit is {limit:,}. {remedy}")


def require_readable_size(subject: str, *, byte_count: int = 0, row_count: int = 0, cell_count: int = 0) -> None:
    """Raise `ValueError` if a file or dataset, called `subject` in the message, exceeds a limit."""
    remedy = "Take a sample of it, or split it."
    require_within(byte_count, MAX_FILE_BYTES, subject, "bytes", remedy)
    require_within(row_count, MAX_ROWS, subject, "rows", remedy)
    require_within(cell_count, MAX_CELLS, subject, "cells", remedy)

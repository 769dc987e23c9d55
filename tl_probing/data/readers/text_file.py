"""Opening a UTF-8 text file that is within the size limits."""

import codecs
import io
from pathlib import Path
from typing import TextIO

from tl_probing.data.limits import MAX_FILE_BYTES, require_readable_size


def open_text(path: Path) -> TextIO:
    """Return the file's content as a seekable in-memory stream, with its line endings unchanged.

    Raises:
        ValueError: If the file is empty, too large or not UTF-8. The caller adds `path` to the message.
    """
    path = path.expanduser()
    require_readable_size("the file", byte_count=path.stat().st_size)
    with path.open("rb") as stream:
        # A pipe has no size until it is read.
        content = stream.read(-1 if path.is_file() else MAX_FILE_BYTES + 1)
    line_count = max(content.count(b"\n"), content.count(b"\r"))
    require_readable_size("the file", byte_count=len(content), row_count=line_count)
    try:
        content.decode("utf-8")
        # UTF-16 without a byte-order mark decodes as UTF-8, with NUL characters.
        invalid_offset = content.find(b"\0")
    except UnicodeDecodeError as error:
        invalid_offset = error.start
    if invalid_offset >= 0:
        line_number = content.count(b"\n", 0, invalid_offset) + 1
        cause = "a NUL character" if content[invalid_offset] == 0 else f"the byte {content[invalid_offset]:#x}"
        raise ValueError(f"the file is not UTF-8 text: line {line_number} contains {cause}. Save it as UTF-8.")
    # Each of several concatenated files may start with a byte-order mark.
    content = content.removeprefix(codecs.BOM_UTF8).replace(b"\n" + codecs.BOM_UTF8, b"\n")
    if not content or content.isspace():
        raise ValueError("the file is empty.")
    return io.TextIOWrapper(io.BytesIO(content), encoding="utf-8", newline="")

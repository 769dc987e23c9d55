"""Linear concept erasure: the Eraser edit, and the methods that fit one."""

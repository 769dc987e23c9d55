"""Examples, readers and splits."""

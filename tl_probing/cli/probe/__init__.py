"""The `tl-probing probe` command."""

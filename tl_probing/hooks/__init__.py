"""Edits, and the adapter that turns them into TransformerLens hooks."""

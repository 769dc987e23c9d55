"""Readers of tables and treebanks."""

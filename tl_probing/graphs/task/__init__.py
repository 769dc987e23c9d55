"""The graphs, their vocabulary, random walks on them and prompt pairs."""

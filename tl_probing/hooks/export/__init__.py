"""Edits in the formats of other programs: Hugging Face checkpoints and llama.cpp control vectors."""

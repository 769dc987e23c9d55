"""Decoding many variants of many prompts in shared passes."""

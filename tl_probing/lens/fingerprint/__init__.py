"""Identifying a model by its weights, configuration and tokenizer."""

"""Metrics: a number for each prompt, computed from the model's logits."""

"""The model classes of TransformerLens: loading, inspection, adapters, RoPE and baseline weights."""

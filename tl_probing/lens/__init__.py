"""Everything that knows TransformerLens: sites, tokens, positions and the runner."""

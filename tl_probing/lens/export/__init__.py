"""The Hugging Face weights inside a bridge, and the ones among them that write to the residual stream."""

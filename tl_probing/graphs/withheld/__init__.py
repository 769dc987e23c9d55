"""The test that separates structure inference from copying: edges that a walk never shows."""

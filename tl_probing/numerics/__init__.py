"""Matrix products and moments that probes, erasers and model passes share."""

"""The saved format and provenance."""

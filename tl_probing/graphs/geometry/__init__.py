"""Whether node means are laid out like a graph."""

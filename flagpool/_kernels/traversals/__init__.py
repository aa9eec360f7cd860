"""The ways in which threads cover windows. Each module has a `program`, and names no reduction."""

"""How the cells of a window become a result."""

"""How the cells of a window become a result. Each reduction is a `code.Code`, and names no traversal."""

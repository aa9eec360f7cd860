"""Runs calls: keeps their plans, compiles their kernels, allocates and launches."""

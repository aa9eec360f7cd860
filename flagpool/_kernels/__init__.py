"""The Triton kernels.

Every tensor in them is a tile of [rows, planes], or broadcasts to one. A row is one thread's block of
positions. The cells of a block are separate tiles in a list, which makes them separate registers.
"""

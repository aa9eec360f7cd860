"""The Triton kernels. Only `spec` can be imported without Triton.

Every tensor in them is a tile of [height, width], or broadcasts to one. A row of the tile is one thread's block of
positions. The cells of a block are separate tiles in a list, which makes them separate registers.
"""

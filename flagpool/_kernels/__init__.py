"""The Triton code. Only `spec` can be imported without Triton.

There is one kernel, in `entry`. It runs the program of a traversal, which calls the device functions of a reduction.

Every tensor is a tile of [height, width], or broadcasts to one. A row of the tile is one thread's block of positions.
The cells of a block are separate tiles in a list, which makes them separate registers.
"""

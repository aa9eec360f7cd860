"""What a pooling call computes, as plain data: windows, axes, operands and reductions."""

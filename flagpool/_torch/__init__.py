"""Everything that hooks into PyTorch: the switch, the operators, and torch.compile."""

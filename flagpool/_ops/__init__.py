"""ATen's rules: from an operator's arguments to a problem and its results, or to a reason to decline."""

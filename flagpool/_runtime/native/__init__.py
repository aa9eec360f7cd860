"""The C++ part, which repeats known calls without entering Python. Without it, everything still works."""

"""`compare`: which pools and filters a program calls, and how much faster flagpool makes it."""

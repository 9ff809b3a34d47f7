"""The command lines. Internal."""

"""Compares a program, or IR, with a reference. Internal."""

"""The passes, in a folder per level, and the operator formulas."""

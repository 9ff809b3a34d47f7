"""Spells fully lowered IR as C. Internal."""

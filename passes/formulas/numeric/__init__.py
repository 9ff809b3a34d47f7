"""Arithmetic on elements, along axes and on matrices."""

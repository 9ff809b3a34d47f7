"""Operators that reshape, move, pick and sort elements, and those on sequences and subgraphs."""

"""Builds the loops that a schedule describes: the nests that it applies to, the tiler, and the direct algorithms."""

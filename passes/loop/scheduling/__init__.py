"""Chooses a schedule for each nest: the algorithms with their rules, the cost model, and the passes."""

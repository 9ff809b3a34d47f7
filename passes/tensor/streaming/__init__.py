"""`fit-ram-limit` and `fit-cache`, which compute neighbouring ops a strip of rows at a time.

`rows` sees an op as rows, a `Stage`. `tracks` says in which step each row is computed, a `Track`. `runs` finds the
series of ops that can share a loop, `plans` chooses among them, and `strips` makes the loops.
"""

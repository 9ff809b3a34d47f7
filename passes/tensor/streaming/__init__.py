"""The `fit-ram-limit` pass: the rows that ops read, schedules for runs of ops, the choice of runs, and their loops."""

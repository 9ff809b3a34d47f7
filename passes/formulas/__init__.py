"""What each operator computes.

The folders hold the formulas, in a file per family. The modules beside them are the language that formulas are written
in, and the tracer that runs them.
"""

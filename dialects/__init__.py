"""Ops, types, expressions, constants, targets, diagnostics and the interpreter."""

"""Hands operators and tiles to C functions of the user's, as docs/call-your-own-c.md describes."""

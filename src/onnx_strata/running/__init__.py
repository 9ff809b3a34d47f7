"""Builds a program's C and calls it, here or in QEMU. Internal."""

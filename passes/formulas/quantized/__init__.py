"""Operators on tensors that are stored as small codes and their scales."""

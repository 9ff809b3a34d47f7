"""Writes files and messages. Internal."""

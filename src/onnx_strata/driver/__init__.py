"""Takes a model through the passes, with any plugins. Internal."""

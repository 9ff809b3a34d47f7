"""`compile`, which takes a model through the driver, the tuner, the checks and the report."""

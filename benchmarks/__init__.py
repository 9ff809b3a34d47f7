"""Scripts that measure the generated C beside its peers."""

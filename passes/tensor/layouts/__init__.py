"""The `assign-layouts` pass, the layouts that it chooses from, and the packing of operands."""

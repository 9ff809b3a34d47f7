"""The `tile` pass, and the partial sums that let its vectors run along a reduction."""

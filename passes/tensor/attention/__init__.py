"""The `fuse-attention` pass: finding attention among formulas, and the loops that compute it in blocks."""

"""The `use-dot-products` pass: gathering an integer product's rows, and the tiles that multiply them."""

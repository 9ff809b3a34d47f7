"""The `use-dot-products` pass: finding an integer product, gathering its rows, and the tiles that multiply them."""

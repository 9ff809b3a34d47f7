"""The passes for products with integer weights, and the ways in which `use-dot-products` gathers activations."""

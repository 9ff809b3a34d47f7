"""The dot algorithm, the ways in which it copies activations, and the `store-unsigned` pass that spares it copies."""

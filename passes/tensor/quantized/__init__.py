"""The `lower-quantized` pass, and the steps by which it turns float arithmetic on quantised values into integers."""

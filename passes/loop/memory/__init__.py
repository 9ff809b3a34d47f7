"""What `order-kernels` and `plan-buffers` work with."""

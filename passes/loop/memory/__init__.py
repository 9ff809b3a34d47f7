"""What `order-kernels` and `plan-buffers` work with: lifetimes, slots, overlaps, offsets and orders."""

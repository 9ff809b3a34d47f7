"""The `use-threads` pass: sharing out the steps of a kernel, and the barriers between kernels."""

"""The `fuse-rows` pass: chains of kernels that agree on their leading axes, and the kernel that replaces one."""

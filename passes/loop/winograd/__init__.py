"""The Winograd algorithm: its transforms, and the kernel that it builds."""

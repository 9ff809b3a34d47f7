"""The `use-winograd` pass: its transforms, its cost model, and the kernel that it builds."""

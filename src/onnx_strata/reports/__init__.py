"""What a program costs, as numbers and as the file of `--report`. Internal."""

"""Getting onto a model's calls, and off them again."""

"""Small autograd building blocks. Knows only torch."""

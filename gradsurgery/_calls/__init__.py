"""What modules receive and return: arguments, containers and picks. Knows no autograd."""

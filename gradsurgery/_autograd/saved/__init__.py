"""What autograd saves for backward: who saved it, and smaller forms to hold it in."""

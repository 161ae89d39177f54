"""`custom_gradient`: the decorator, its node, and what it keeps for backward."""

"""From gradients to numbers, across shards and ranks."""

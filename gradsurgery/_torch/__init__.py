"""What every layer needs from torch: its private names, norms and shards."""

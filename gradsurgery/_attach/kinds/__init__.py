"""What a tap runs around a call: a wrapper for each way in which rules act."""

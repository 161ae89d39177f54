"""What a tap runs around a call: a layer for each way in which rules act."""

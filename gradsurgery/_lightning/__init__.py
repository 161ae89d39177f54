"""The host for a Lightning Trainer. With `demos`, alone knows Lightning."""

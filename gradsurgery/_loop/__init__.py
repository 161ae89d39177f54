"""The host for a training loop of your own: `attach`."""

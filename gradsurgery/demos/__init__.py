"""The models and data that `train.py` runs. They use only the public API, as your own code would."""


class DemoError(Exception):
    """Bad input to a demo. The message names the cause and the fix."""

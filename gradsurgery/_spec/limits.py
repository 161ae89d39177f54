"""A rule file is data, so reading one takes bounded time and memory."""

FILE_BYTES = 2**20
RULES = 500
DEPTH = 20
VALUES = 100_000  # Once aliases and references are expanded.
INTERPOLATED_CHARACTERS = 50_000  # In distinct strings that are more than one plain reference.
REFERENCE_CHAIN = 40


class PastLimit(Exception):
    """Reading stops here, since going on is what the limit is there to prevent."""

"""A rule file is data, so reading one takes bounded time and memory."""

FILE_BYTES = 2**20
RULES = 500
DEPTH = 20
VALUES = 100_000  # Once aliases and references are expanded.
PARSED_CHARACTERS = 20_000  # In distinct strings that need OmegaConf's parser, which plain references do not.
REFERENCE_CHAIN = 40

TOO_DEEP = f"the nesting is deeper than the limit of {DEPTH} levels. Flatten it."

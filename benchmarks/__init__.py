"""A regular package, so that one of this name which a library installs does not hide it."""

"""The command line. It imports torch only for a command that needs it, and never Lightning."""

"""One run, whoever hosts it: where its rules come from, their revisions, its state, and resuming."""

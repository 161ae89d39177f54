"""Rules and a model to a printable list of sites. Changes nothing."""

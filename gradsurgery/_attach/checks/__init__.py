"""Refusals before the first step, and warnings during the run."""

"""The engine: puts a plan onto a model, acts around each optimizer's step, and measures."""

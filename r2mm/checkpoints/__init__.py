"""The files that hold a model: its card, its weights, and earlier formats."""

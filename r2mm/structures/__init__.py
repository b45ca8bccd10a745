"""What every other package speaks of: boxes, instances, and a model's input."""

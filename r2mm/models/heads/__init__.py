"""Detection heads, each with its box coder and loss."""

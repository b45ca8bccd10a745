"""Scores, costs, equivariance errors and plots."""

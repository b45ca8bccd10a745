"""Scoring a model on labelled images, and reporting its errors."""

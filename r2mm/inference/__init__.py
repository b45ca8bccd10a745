"""Fusing, exporting and running trained models."""

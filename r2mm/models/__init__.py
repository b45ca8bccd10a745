"""Whole networks, on torch and timm. Importing this registers the classifiers with timm."""

from r2mm.models import r2net, symnet

__all__ = ["r2net", "symnet"]

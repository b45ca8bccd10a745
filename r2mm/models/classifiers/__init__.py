"""Our classifiers. Importing this registers them with timm."""

from r2mm.models.classifiers import r2net, symnet

__all__ = ["r2net", "symnet"]

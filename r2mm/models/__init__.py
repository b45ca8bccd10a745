"""Whole networks. Detectors of our own parts need torch alone; ``classifiers`` and ``TimmBackbone`` need timm."""

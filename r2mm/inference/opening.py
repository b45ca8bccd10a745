"""Open a model without knowing whether it detects or classifies."""

from typing import Any

from r2mm.checkpoints.card import ModelCard
from r2mm.errors import UserError
from r2mm.inference.classifier import Classifier
from r2mm.inference.detector import Detector
from r2mm.inference.runtimes import Runtime


def predictor_for(opened: tuple[ModelCard, Runtime], bands: Any = None, **for_detectors: Any) -> Detector | Classifier:
    """From what ``open_model`` gives. ``for_detectors`` are ``Detector``'s further arguments."""
    if opened[0].task == "detect":
        return Detector(opened, bands=bands, **for_detectors)
    if given := [name for name, value in for_detectors.items() if value is not None]:
        raise UserError(f"--{given[0].replace('_', '-')} is for detectors, and this model is a classifier")
    return Classifier(opened, bands=bands)

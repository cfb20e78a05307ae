"""Another name for the classifier of `commsan.knowledge.signatures.classifier`."""

from commsan.knowledge.signatures.classifier import Classifier as Catalogue

__all__ = ["Catalogue"]

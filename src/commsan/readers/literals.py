"""Another name for `commsan.knowledge.literals`."""

from commsan.knowledge.literals import Literals

__all__ = ["Literals"]

"""What stands for an error that no other entry knows."""

from commsan.knowledge.signatures.tables import named

EXCEPTION = named("fallbacks", "exception")
UNFINISHED_TRACEBACK = named("fallbacks", "unfinished-traceback")

"""What stands for an error that no other entry knows."""

from commsan.knowledge.signatures.catalogue import NAMED

EXCEPTION = NAMED["exception"]
UNFINISHED_TRACEBACK = NAMED["unfinished-traceback"]

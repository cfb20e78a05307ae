"""A remedy that the known bugs share with the signatures."""

from commsan.knowledge.signatures.tables import REMEDIES

NO_EXTRA_DUMP = REMEDIES["no-extra-dump"]

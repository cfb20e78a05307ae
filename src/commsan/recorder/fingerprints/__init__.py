"""`--fingerprint`: records a hash and a norm of the inputs and outputs of each operation."""

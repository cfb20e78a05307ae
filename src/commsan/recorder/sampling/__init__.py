"""Records what the threads and the device of a rank that has gone quiet are doing."""

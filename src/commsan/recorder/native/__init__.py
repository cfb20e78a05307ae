"""The recorder's hot path in C++, and how a process finds and loads it."""

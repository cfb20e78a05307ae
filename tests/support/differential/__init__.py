"""Shows that the native recorder and the Python one record the same.

The native one takes over a call site only after its first dozen calls, so every scenario repeats
its calls from the same lines, and misbehaves only once they are warm.
"""

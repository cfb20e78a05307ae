from supervised import stage  # noqa: F401

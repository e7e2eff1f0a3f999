"""Random-weight models, for tests and timing."""

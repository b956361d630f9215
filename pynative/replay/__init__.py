"""A cache of plans, and nothing else: their keys, and the callable that users hold."""

"""``watch`` saves the step of a real run that fails, and ``replay`` repeats that step.

``watch`` runs inside other people's training, so this package uses only torch's public names, and
only ``replaying.py`` needs the bridge. Read ``watcher.py`` first.
"""

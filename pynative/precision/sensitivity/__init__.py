"""``sensitivity``: which layers a recipe hurts most.

``measuring.py`` runs the passes. ``probes.py`` finds each layer's error and the gradient at its
output, in either library. ``metrics.py`` has the two metrics, and ``table.py`` has the result.
"""

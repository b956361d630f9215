"""``compare``: where two runs diverge, and whether that is a bug or rounding.

``tracer.py`` repeats each op of a run in float64, and keeps the run's dataflow with a small sketch
of each tensor. ``verdict.py`` compares the float64 results of two such runs, and ``locating.py``
aligns the runs by their values, so that names and op sequences may differ. ``sides.py`` starts it
all.
"""

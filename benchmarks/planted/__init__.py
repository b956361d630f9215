"""Pairs of models for `pn.compare`: correct ones, and ones with a planted bug."""

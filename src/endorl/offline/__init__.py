"""Policies that are learnt from a log alone, and the evidence that they improve on it."""

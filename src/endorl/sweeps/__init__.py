"""Sweeps of training runs, in local processes or on a Ray cluster."""

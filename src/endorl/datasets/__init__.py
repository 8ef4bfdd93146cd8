"""Offline datasets, from tables and from Minari."""

"""Numerical routines on arrays, independent of environments and of training."""

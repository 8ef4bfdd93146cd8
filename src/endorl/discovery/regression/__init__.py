"""Sparse nonlinear regression, and tests that allow for serial dependence."""

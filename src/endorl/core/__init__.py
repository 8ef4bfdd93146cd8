"""Observation and action layouts, trajectories, the protocols between layers, and errors."""

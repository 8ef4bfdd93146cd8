"""Advantage estimation and the fits that use it."""

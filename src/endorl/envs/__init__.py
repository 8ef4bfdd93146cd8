"""Benchmark environments with a known ground truth."""

"""Run directories and their file formats."""

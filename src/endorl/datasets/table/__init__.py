"""Conversion of tables to offline datasets."""

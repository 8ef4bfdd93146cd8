"""The tests that need no model of the mechanism, and the verdicts."""

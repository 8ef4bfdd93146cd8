"""The `info` key under which a benchmark environment reports its ground truth."""

TRUTH_KEY = "endorl_truth"
"""Holds a dict with `clean_reward`, the reward without its exogenous part. For evaluation only."""

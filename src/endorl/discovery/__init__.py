"""Which signals decisions need: a causal graph, three tests, and a verdict for each signal."""

"""The graph test: the parents of the reward, of termination and of each signal."""

"""Reinforcement learning algorithms. `registry` lists them without importing JAX."""

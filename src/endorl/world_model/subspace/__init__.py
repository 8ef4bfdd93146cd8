"""Identification of the action-sufficient subspace of the latent state."""

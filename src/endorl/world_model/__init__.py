"""The structured sequential VAE, its action-sufficient states (ASRs) and model rollouts."""

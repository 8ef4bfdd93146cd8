"""Maps from observations to the features that a policy reads."""

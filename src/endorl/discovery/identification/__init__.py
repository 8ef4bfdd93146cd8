"""System identification for the log of a plant: feedback, sensor noise and slow dynamics."""

"""Image encoders of the world model."""

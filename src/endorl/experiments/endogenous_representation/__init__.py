"""The experiment of Pan and Schölkopf (2023)."""

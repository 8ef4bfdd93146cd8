"""The stages that only logged data needs, since it is no randomised experiment."""

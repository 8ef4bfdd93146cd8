"""The strategies with which the online trainer learns a representation."""

"""The training loop, and the trainers behind `discover`, `train` and `fit`."""

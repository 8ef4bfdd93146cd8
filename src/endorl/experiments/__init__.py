"""The papers' experiments, behind `endorl reproduce`."""

"""Small MDPs and ExoMDPs, solved exactly."""

from endorl.tabular.env import TabularEnv
from endorl.tabular.mdp import ExoMdp, Mdp
from endorl.tabular.solve import Values, solve

__all__ = ["ExoMdp", "Mdp", "TabularEnv", "Values", "solve"]

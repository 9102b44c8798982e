"""An exact, differentiable solver for finite MDPs."""

from jaxpg import estimators, examples, plot, policies, testing
from jaxpg._status import Status
from jaxpg._xla import mappings as _mappings
from jaxpg._xla.sharding import sharded_vmap
from jaxpg.bellman._criterion import Criterion
from jaxpg.bellman._public import Evaluation, Solution
from jaxpg.control._optimize import Run, Step, optimize, optimize_step, project_simplex
from jaxpg.control._regret import regret
from jaxpg.control._solve import solve
from jaxpg.criteria import Average, Discounted, Horizon, Total
from jaxpg.critics._fitted import Critic, critic_gradient, fit_critic
from jaxpg.critics._natural import compatible_critic, natural_gradient
from jaxpg.evaluation._distributions import discounted_distribution, stationary_distribution
from jaxpg.evaluation._evaluate import evaluate
from jaxpg.io._by_state import load_policy, state_numbers
from jaxpg.io._files import load, save
from jaxpg.io._gymnasium import from_gymnasium, to_gymnasium
from jaxpg.io._libraries import from_mdptoolbox, from_quantecon
from jaxpg.models._mdp import MDP
from jaxpg.models._model import Model
from jaxpg.models._random import random_mdp, random_sparse_mdp
from jaxpg.models._sparse import SparseMDP
from jaxpg.sampling._audit import Audit, audit, audit_samples
from jaxpg.sampling._moments import expected_gradient, reinforce_variance
from jaxpg.sampling._rollouts import Rollout, rollout
from jaxpg.theorem._gradients import autodiff_gradient, policy_gradient
from jaxpg.theorem._verify import Verification, verify

_mappings.watch()

__all__ = [
    "MDP",
    "Audit",
    "Average",
    "Criterion",
    "Critic",
    "Discounted",
    "Evaluation",
    "Horizon",
    "Model",
    "Rollout",
    "Run",
    "Solution",
    "SparseMDP",
    "Status",
    "Step",
    "Total",
    "Verification",
    "audit",
    "audit_samples",
    "autodiff_gradient",
    "compatible_critic",
    "critic_gradient",
    "discounted_distribution",
    "estimators",
    "evaluate",
    "examples",
    "expected_gradient",
    "fit_critic",
    "from_gymnasium",
    "from_mdptoolbox",
    "from_quantecon",
    "load",
    "load_policy",
    "natural_gradient",
    "optimize",
    "optimize_step",
    "plot",
    "policies",
    "policy_gradient",
    "project_simplex",
    "random_mdp",
    "random_sparse_mdp",
    "regret",
    "reinforce_variance",
    "rollout",
    "save",
    "sharded_vmap",
    "solve",
    "state_numbers",
    "stationary_distribution",
    "testing",
    "to_gymnasium",
    "verify",
]

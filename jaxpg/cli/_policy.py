"""From `--policy` to a table of probabilities."""

from pathlib import Path

import numpy as np

from jaxpg._display import counted
from jaxpg.bellman._criterion import Criterion, time_steps
from jaxpg.cli import _named as named
from jaxpg.cli import _output as output
from jaxpg.cli._options import Flags
from jaxpg.io._archive import Archive
from jaxpg.io._by_state import read_policy, uniform_policy, without_choice
from jaxpg.io._labels import Labels, actions_of, listing, states_of
from jaxpg.io._paths import prefix_errors
from jaxpg.models._model import Model
from jaxpg.models._tables import policy_table

FORMS = "uniform, a file, FILE.npz:NAME, an array in the model's .npz, an action or STATE=ACTION"
OTHERS = "*"


def chosen_policy(text: str, flags: Flags, mdp: Model, criterion: Criterion) -> np.ndarray:
    """Probabilities `[S, A]` or `[T, S, A]`, which may still include forbidden actions."""
    pi, steps = _read(text, flags.model or "", mdp), time_steps(criterion)
    if pi.ndim == 3 and pi.shape[1:] == mdp.rewards.shape and len(pi) != steps:
        raise ValueError(f"--policy is for {len(pi):,} steps; use it with --horizon {len(pi)}.")
    if pi.shape[-2:] == mdp.rewards.shape and pi.ndim <= 3:
        pi = _completed(pi.astype(np.result_type(pi, np.float32)), mdp, criterion)
        _refuse_forbidden(pi, mdp)
    return policy_table(mdp, pi, steps=steps, name="--policy").astype(flags.dtype)


def masked_mass(mdp: Model, pi: np.ndarray) -> np.ndarray:
    """The probability that each state gives to forbidden actions, with a note if there is any."""
    removed = (pi * ~np.asarray(mdp.mask)).sum(-1) * ~np.asarray(mdp.terminal)
    most = np.atleast_2d(removed).max(0)
    if most.any():
        states = counted(np.count_nonzero(most), "state")
        output.note(
            f"in {states} the policy gives probability to actions that are not allowed, most in "
            f"{states_of(mdp)[most.argmax()]} ({most.max():.3g}); it was shared among the "
            "allowed actions, in proportion"
        )
    return removed


def _read(text: str, model: str, mdp: Model) -> np.ndarray:
    actions, (file, _, name) = actions_of(mdp), text.rpartition(":")
    if text == "uniform":
        return uniform_policy(mdp)
    if named.is_file(text):
        return read_policy(text, mdp)
    if text.lower().endswith(".npz"):
        return _from_archive(text, "", mdp)
    if file.lower().endswith(".npz"):
        return _from_archive(file, name, mdp)
    has_arrays = model.lower().endswith(".npz")
    listed = named.pairs(text) if actions.find(text) is None else [(OTHERS, text)]
    if has_arrays and (listed is None or Archive(Path(model).expanduser()).find(text)):
        return _from_archive(model, text, mdp)
    if listed is None:
        named.refuse_workbook("--policy", text)
        raise ValueError(
            f"--policy is {text!r}; give {FORMS}. The actions are {listing(actions.names)}."
        )
    with prefix_errors("--policy"):
        return _from_pairs(listed, mdp, actions)


def _from_archive(file: str, name: str, mdp: Model) -> np.ndarray:
    archive = Archive(Path(file).expanduser())
    if not name:
        name = next(iter(archive.headers)) if len(archive.headers) == 1 else "policy"
    _check_names(archive, mdp)
    return archive.read(archive.require(name, f"For --policy, give {FORMS}"))[0]


def _check_names(archive: Archive, mdp: Model) -> None:
    """Arrays go by position, so those that `--output` wrote for another order would be misread."""
    for key in archive.headers.keys() & {"state_names", "action_names"}:
        own, header = np.array(getattr(mdp, key) or []), archive.headers[key]
        if own.size and header.dtype.kind == "U":
            with np.load(archive.path) as arrays:
                if header != (own.shape, own.dtype) or (arrays[key] != own).any():
                    raise ValueError(
                        f"{archive.path} has other {key} than the model, or another order; give "
                        "the policy as a .csv file, which is matched by name."
                    )


def _from_pairs(listed: list[tuple[str, str]], mdp: Model, actions: Labels) -> np.ndarray:
    """A state that is not listed takes its only allowed action, or else the one given for "*"."""
    pi, no_choice = np.zeros(mdp.rewards.shape), without_choice(mdp)
    pi[:, actions.numbers([action for state, action in listed if state == OTHERS])] = 1
    pi[no_choice] = uniform_policy(mdp)[no_choice]
    own = [pair for pair in listed if pair[0] != OTHERS]
    if len(listed) - len(own) > 1:
        raise ValueError(f"{OTHERS} is listed twice; keep one.")
    states = named.distinct_states(states_of(mdp), [state for state, _ in own])
    pi[states] = actions.numbers([action for _, action in own])[:, None] == np.arange(actions.count)
    return pi


def _completed(pi: np.ndarray, mdp: Model, criterion: Criterion) -> np.ndarray:
    """Policies from data leave a row empty where no decision is made, as all actions are alike."""
    empty, mask, terminal = ~pi.any(-1), np.asarray(mdp.mask), np.asarray(mdp.terminal)
    names, states = states_of(mdp), np.flatnonzero(np.atleast_2d(empty).any(0))
    if terminal[states].all():
        return pi
    # With entropy, a state earns something from its choice even if the actions are alike.
    matter = mask[states].sum(1) > 1 if criterion.entropy else ~_actions_alike(mdp, states)
    if (matter & ~terminal[states]).any():
        states = states[matter | terminal[states]]
        raise ValueError(
            f"--policy has no action in {names.several(states)}; choose one there, or if "
            f"episodes end there, add {_as_flag(names, states)}."
        )
    output.note(
        f"--policy has no action in {names.several(states)}, where the choice changes nothing; if "
        f"episodes end there, add {_as_flag(names, states)}"
    )
    return np.where(empty[..., None], uniform_policy(mdp), pi)


def _actions_alike(mdp: Model, states: np.ndarray) -> np.ndarray:
    """Whether all the allowed actions in each of `states` have the same reward and transitions."""
    from scipy.sparse import csr_array

    edges, (count, actions) = mdp.edges(), mdp.rewards.shape
    places = (edges.state.astype(np.int64) * actions + edges.action, edges.successor)
    rows = csr_array((edges.probability, places), (count * actions, count))
    mask, rewards = np.asarray(mdp.mask)[states], np.asarray(mdp.rewards)[states]
    row, action = np.nonzero(mask)
    first, start = mask.argmax(1)[row], states[row] * actions
    differs = abs(rows[start + action] - rows[start + first]).sum(1) > 0
    return np.bincount(row, differs | (rewards[row, action] != rewards[row, first])) == 0


def _refuse_forbidden(pi: np.ndarray, mdp: Model) -> None:
    mask = np.asarray(mdp.mask)
    stuck = (pi > 0).any(-1) & ~((pi > 0) & mask).any(-1) & ~np.asarray(mdp.terminal)
    if (states := np.flatnonzero(np.atleast_2d(stuck).any(0))).size:
        names, allowed = states_of(mdp), actions_of(mdp).listed(mask[states[0]])
        raise ValueError(
            f"--policy chooses only actions that are not allowed in {names.several(states)}; in "
            f"{names[states[0]]}, choose from {allowed}."
        )


def _as_flag(labels: Labels, states: np.ndarray) -> str:
    names = [labels.names[state] for state in states[:9]]
    is_plain = len(states) < 9 and all(name.isalnum() for name in names)
    return f"--terminal {','.join(names)}" if is_plain else "them to --terminal"

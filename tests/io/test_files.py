"""Saving and loading models."""

import errno
import io
import zipfile

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jaxpg
from jaxpg import MDP, SparseMDP
from tests.support import DATA

TRANSITIONS = np.array(
    [[[0.25, 0.75, 0], [0, 0.5, 0.5]], [[0, 1, 0], [0, 1, 0]], [[0, 0, 1], [0, 0, 1]]]
)
REWARDS = np.array([[1.0, 2.0], [0.0, 0.0], [0.0, 0.0]])


def with_everything(dtype=np.float64):
    """State 1 absorbs and pays nothing, but is deliberately not terminal."""
    rewards = np.zeros((3, 2, 3), dtype)
    rewards[0] = [[4, -1, 0], [0, 2, 7]]
    mask = [[True, True], [False, True], [True, True]]
    return MDP(TRANSITIONS.astype(dtype), rewards, [0.5, 0.5, 0], mask, terminal=[2])


def with_hub(dtype=np.float64, spokes=300):
    """State 0 reaches every other, so its row has a tail. The last state is terminal."""
    rest = np.arange(1, spokes)
    state, successor = (
        np.r_[np.zeros(spokes, int), rest, rest],
        np.r_[rest, spokes, rest + 1, 0 * rest],
    )
    probability = np.r_[
        np.arange(1, spokes + 1) / (spokes * (spokes + 1) / 2), np.ones(2 * len(rest))
    ]
    action = (successor == 0).astype(int)
    amounts = probability.astype(dtype), (successor % 7 / 8).astype(dtype)
    labels = {"action_names": ["on", "back ↩"], "costs": True}
    return SparseMDP.from_edges(
        state, action, successor, *amounts, initial=0, terminal=[spokes], **labels
    )


def with_names():
    return with_everything().replace(state_names=["1", "NA", "=né\n\0"], action_names=["", "007"])


def assert_identical(found, wanted):
    assert jax.tree.structure(found) == jax.tree.structure(wanted)
    for left, right in zip(jax.tree.leaves(found), jax.tree.leaves(wanted), strict=True):
        assert_array_equal(left, right, strict=True)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.npz"


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_saved_model_comes_back_exactly(path, dtype):
    jaxpg.save(path, with_everything(dtype))
    assert_identical(jaxpg.load(str(path)), with_everything(dtype))


def test_rows_that_the_constructor_would_rescale_come_back_exactly(path):
    mdp = jax.jit(MDP)(TRANSITIONS * (1 + 2e-15), REWARDS[..., None] * [0.1, 0.2, 0.7])
    assert not np.array_equal(mdp.replace().replace(mask=None).transitions, mdp.transitions)
    jaxpg.save(path, mdp)
    assert_identical(jaxpg.load(path), mdp)


def test_version_1_stays_readable():
    assert_identical(jaxpg.load(DATA / "format_1.npz"), with_everything())


def test_version_2_stays_readable():
    found, wanted = jaxpg.load(DATA / "format_2.npz"), with_hub()
    assert type(found) is SparseMDP and found.costs and found.action_names == ("on", "back ↩")
    assert np.flatnonzero(found.terminal).tolist() == [300] and found.initial[0] == 1
    for left, right in zip(found.edges(), wanted.edges(), strict=True):
        assert_allclose(left, right, rtol=1e-14)


@pytest.mark.parametrize(
    ("make", "version"),
    [
        (with_everything, 1),
        (with_names, 2),
        (lambda: with_everything().replace(costs=True), 2),
        (lambda: with_names().to_sparse(), 2),
        (
            lambda: SparseMDP([[[1, 1, 0]], [[1, 0, 9]]], [[[0.1, 0.2, 0.7]], [[1, 0, 0]]], [1, 0]),
            2,
        ),
        (with_hub, 2),
        (lambda: with_hub(np.float32), 2),
        (lambda: with_hub().replace(terminal=[0, 300]), 2),
        (lambda: with_hub().replace(rewards=np.arange(301) % 300 / 7), 2),
    ],
)
def test_every_kind_comes_back_exactly_in_the_oldest_format_that_holds_it(path, make, version):
    jaxpg.save(path, mdp := make())
    assert_identical(jaxpg.load(path), mdp)
    with np.load(path) as arrays:
        assert arrays["jaxpg_format"] == version


def test_a_sparse_file_grows_with_the_edges(path):
    jaxpg.save(path, mdp := with_hub(spokes=20_000))
    with zipfile.ZipFile(path) as zipped:
        assert sum(entry.file_size for entry in zipped.infolist()) < 40 * len(mdp.edges().state)
    assert_identical(jaxpg.load(path), mdp)


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("tail_sizes", lambda x: x + 1, "tails of its long rows are damaged"),
        ("tail_successors", lambda x: x + 1, "tails of its long rows are damaged"),
        ("tail_probabilities", lambda x: -x, "tails of its long rows are damaged"),
        ("tail_rewards", lambda x: x * np.nan, "tails of its long rows are damaged"),
        ("successors", lambda x: x + 1, "successors at state 0, action 0, place 0 is 302"),
        ("labels", lambda x: x[:-1], "labels are damaged"),
        ("labels", None, "no array 'labels'"),
        ("tail_sizes", None, "no array 'tail_sizes'"),
    ],
)
def test_an_edited_sparse_file_is_checked(path, name, change, message):
    with np.load(DATA / "format_2.npz") as saved:
        arrays = dict(saved)
    old = arrays.pop(name)
    np.savez(path, **arrays, **{name: change(old)} if change else {})
    with pytest.raises(ValueError, match=rf"model\.npz.*{message}"):
        jaxpg.load(path)


def test_foreign_sparse_arrays(path):
    np.savez(
        path, successors=[[[0, 1]], [[1, 1]]], probabilities=np.full((2, 1, 2), 0.5), rewards=[1, 0]
    )
    mdp = jaxpg.load(path)
    assert type(mdp) is SparseMDP and mdp.terminal.tolist() == [False, True]


def test_options_use_the_names_in_a_saved_file(path):
    jaxpg.save(path, with_names())
    mdp = jaxpg.load(path, initial="NA", terminal=[1])
    assert mdp.initial.tolist() == [0, 1, 0] and mdp.terminal.tolist() == [True, False, True]
    assert jaxpg.load(path, initial="initial").initial.tolist() == [0.5, 0.5, 0]
    with pytest.raises(ValueError, match=r"model\.npz: terminal: there is no state 0"):
        jaxpg.load(path, terminal=[0])


def test_newer_version_is_refused_before_its_arrays_are_looked_for(path):
    np.savez(path, jaxpg_format=3, something_new=[1.0])
    with pytest.raises(ValueError, match=r"format version 3.*upgrade jaxpg"):
        jaxpg.load(path)


def test_failed_save_leaves_the_old_file_and_nothing_else(path, monkeypatch):
    jaxpg.save(path, with_everything())

    def fill_the_disk(file, **_):
        file.write(b"PK")
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(np, "savez_compressed", fill_the_disk)
    with pytest.raises(OSError, match=r"No space.*model\.npz"):
        jaxpg.save(path, MDP(TRANSITIONS, REWARDS))
    assert list(path.parent.iterdir()) == [path]
    assert_identical(jaxpg.load(path), with_everything())


def test_save_keeps_permissions_and_links(path):
    path.touch(0o600)
    (link := path.with_name("link.npz")).symlink_to(path)
    jaxpg.save(link, with_everything())
    assert link.is_symlink() and path.stat().st_mode & 0o777 == 0o600
    assert_identical(jaxpg.load(path), with_everything())


def test_save_refuses_what_it_cannot_write(path):
    mdp = with_everything()
    with pytest.raises(ValueError, match="name of the file first"):
        jaxpg.save(mdp, path)
    with pytest.raises(ValueError, match=r"not a known kind of file; use \.npz"):
        jaxpg.save(path.with_suffix(".pkl"), mdp)
    with pytest.raises(ValueError, match=r"could not hold the start.*use \.npz"):
        jaxpg.save(path.with_suffix(".csv"), mdp)
    with pytest.raises(ValueError, match="batch"):
        jaxpg.save(path, MDP.batch(TRANSITIONS[None], REWARDS[None]))
    with pytest.raises(ValueError, match="traced"):
        jax.eval_shape(lambda mdp: jaxpg.save(path, mdp), mdp)
    with pytest.raises(FileNotFoundError, match=r"missing.model\.npz"):
        jaxpg.save(path.parent / "missing" / path.name, mdp)
    assert not list(path.parent.iterdir())


def test_foreign_states_that_absorb_and_pay_nothing_become_terminal(path):
    transitions = np.eye(5)[:, None].repeat(2, 1)
    rewards, mask = np.zeros((5, 2)), np.ones((5, 2), bool)
    rewards[1, 0] = -1  # pays
    transitions[2, 0, 0] = 1e-30  # leaks
    transitions[3:, 1] = np.eye(5)[0]  # can leave, but in state 4 that is forbidden
    mask[4, 1] = False
    np.savez(path, transitions=transitions, rewards=rewards, mask=mask)
    assert jaxpg.load(path).terminal.tolist() == [True, False, False, False, True]


@pytest.mark.parametrize(
    ("name", "terminal"),
    [("frozenlake_4x4", [5, 7, 11, 12, 15]), ("sb_gambler_p25", [0, 100]), ("puterman_9_1_1", [])],
)
def test_textbook_files(name, terminal):
    assert np.flatnonzero(jaxpg.load(DATA / "cases" / f"{name}.npz").terminal).tolist() == terminal


def test_options_select_arrays_or_give_values(path):
    notes = np.array([{"never": "unpickled"}])
    np.savez(path, tx_mat=TRANSITIONS, r_mat=REWARDS, d_0=[0.0, 1.0, 0.0], notes=notes)
    with pytest.raises(ValueError, match=r"no array 'transitions'.*'tx_mat' \[3, 2, 3\], 'r_mat'"):
        jaxpg.load(path)
    names = {"transitions": "tx_mat", "rewards": "R_MAT"}
    assert jaxpg.load(path, **names, initial="d_0").initial.tolist() == [0, 1, 0]
    assert jaxpg.load(path, **names, initial=2).initial.tolist() == [0, 0, 1]
    with pytest.raises(ValueError, match="no array 'start'"):
        jaxpg.load(path, **names, initial="start")
    with pytest.raises(ValueError, match="pickled objects"):
        jaxpg.load(path, **names, initial="notes")
    with pytest.raises(ValueError, match="reward is not an option"):
        jaxpg.load(path, reward="r_mat")


def test_given_terminal_states_add_to_those_of_the_file(path):
    jaxpg.save(path, with_everything())
    assert jaxpg.load(path, terminal=[1]).terminal.tolist() == [False, True, True]


def test_letter_case_byte_order_and_layout_do_not_matter(tmp_path):
    with (path := tmp_path / "MODEL.NPZ").open("wb") as file:
        transitions = np.asfortranarray(TRANSITIONS.astype(">f8"))
        np.savez(file, Transitions=transitions, REWARDS=REWARDS.astype(">i2"), Initial=1)
    mdp = jaxpg.load(path)
    assert_allclose(mdp.transitions, TRANSITIONS)
    assert mdp.rewards.tolist() == REWARDS.tolist() and mdp.initial.tolist() == [0, 1, 0]


def test_names_that_differ_only_in_case_are_not_guessed_between(path):
    np.savez(path, transitions=TRANSITIONS, Rewards=REWARDS, REWARDS=-REWARDS)
    with pytest.raises(ValueError, match="both 'Rewards' and 'REWARDS'"):
        jaxpg.load(path)
    assert jaxpg.load(path, rewards="REWARDS").rewards[0, 0] == -1


def test_invalid_model_names_the_file_and_the_place(path):
    np.savez(path, transitions=0.9 * TRANSITIONS, rewards=REWARDS)
    with pytest.raises(ValueError, match=r"model\.npz: transitions at state 0, action 0 sum to"):
        jaxpg.load(path)


@pytest.mark.parametrize(
    "content", [b"", b"state,action\n0,1\n", b"\x93NUMPY\x01\x00", b"\x80\x04"]
)
def test_other_kinds_of_file_get_one_error(path, content):
    path.write_bytes(content)
    with pytest.raises(ValueError, match=r"model\.npz is damaged, cut short or not an \.npz"):
        jaxpg.load(path)


def test_a_cut_anywhere_is_reported(path):
    whole = (DATA / "format_1.npz").read_bytes()
    for length in range(0, len(whole), 13):
        path.write_bytes(whole[:length])
        with pytest.raises(ValueError, match="cut short"):
            jaxpg.load(path)


def test_a_flipped_bit_never_gives_another_model(path):
    whole, refused = (DATA / "format_1.npz").read_bytes(), 0
    for place in range(0, len(whole), 3):
        path.write_bytes(whole[:place] + bytes([whole[place] ^ 4]) + whole[place + 1 :])
        try:
            mdp = jaxpg.load(path)
        except ValueError as error:
            refused += "model.npz" in str(error)
        else:
            assert_identical(mdp, with_everything())
    assert refused > 100


def test_size_is_refused_from_the_header_alone(path):
    header = io.BytesIO()
    description = {"descr": "<f8", "fortran_order": False, "shape": (10**6, 10, 10**6)}
    np.lib.format.write_array_header_1_0(header, description)
    np.savez(path, rewards=REWARDS)
    with zipfile.ZipFile(path, "a") as zipped:
        zipped.writestr("transitions.npy", header.getvalue())
    with pytest.raises(ValueError, match=r"needs about 320\.0 TB of memory"):
        jaxpg.load(path)

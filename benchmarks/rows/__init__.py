"""Each module declares some groups of rows. Nothing is drawn or compiled until a row is built."""

from benchmarks.rows import (
    calls,
    commands,
    control,
    gradients,
    loading,
    policies,
    published,
    sampling,
    split,
)


def all_rows(folder, sepsis=None):
    """`folder` is for the files that rows write, and `sepsis` is the path of ICU-Sepsis."""
    return [
        *gradients.ROWS,
        *policies.ROWS,
        *split.ROWS,
        *control.ROWS,
        *sampling.ROWS,
        *calls.ROWS,
        *published.rows(sepsis),
        *loading.rows(folder),
        *commands.rows(folder),
    ]

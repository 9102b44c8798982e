"""The exact evaluation of a policy, and the distributions of a chain."""

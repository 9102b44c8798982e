"""The policy gradient theorem, autodiff, and the check of one against the other."""

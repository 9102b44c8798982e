"""The numerics of Markov chains: operators, graphs, and solvers behind one interface."""

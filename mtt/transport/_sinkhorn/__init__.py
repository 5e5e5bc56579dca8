"""Entropic optimal transport by Sinkhorn's algorithm, inside a JAX program.

The notation is that of Peyré and Cuturi, "Computational Optimal Transport" (2019): the weights are
a and b, the cost matrix is C, the dual potentials are f and g, and the plan is P.

Each module builds on those before it:

    _cost_matrix    C, either stored or recomputed a block of rows at a time
    _duality        the plan that two potentials define, its cost and its duality gap
    _sketch         a sparse stand-in for a plan that is too large to store
    _iteration      Sinkhorn's updates at a fixed ε
    _annealing      ε-scaling, and the rules for when to stop
    _truncation     solving again with capped costs, where floats cannot resolve the small ones
    _distance       W_p and its gradient
    _coupling       the entropic `Coupling`
"""

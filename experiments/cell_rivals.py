"""Two published neural methods that predict treated cells, to set beside `mtt fit`.

Each trains on lists of populations, and yields a predictor after each of some numbers of steps.
"""

import contextlib
import io
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import linen, nnx
from jaxtyping import Array, Float, PRNGKeyArray
from ott.neural.methods.neuraldual import W2NeuralDual
from ott.neural.networks.potentials import BasePotential
from sklearn.decomposition import PCA

Cells = Float[np.ndarray, "cells genes"]
Predict = Callable[[Cells], Cells]


class ConvexNetwork(BasePotential):
    """CellOT's input-convex network, which starts near the potential |x|² / 2 of the identity.

    ott-jax's own has a quadratic form in each unit, and so takes ten times as long.
    """

    @property
    def is_potential(self) -> bool:
        """Say that the network returns the potential, and not its gradient."""
        return True

    @linen.compact
    def __call__(self, x: Float[Array, "*cells k"]) -> Float[Array, " *cells"]:
        """Evaluate it. The solver keeps the weights whose names begin with w_z positive."""
        z = linen.leaky_relu(linen.Dense(64)(x), 0.2) ** 2
        for layer, width in enumerate([64, 64, 64, 1]):
            small = linen.initializers.uniform(1 / 64)
            z = linen.Dense(width, False, kernel_init=small, name=f"w_z{layer}")(z)
            z += linen.Dense(width)(x)
            z = linen.leaky_relu(z, 0.2) if width > 1 else z
        return z[..., 0] + (x**2).sum(-1) / 2


def cellot(
    control: list[Cells], treated: list[Cells], rate: float, steps: Sequence[int]
) -> Iterator[Predict]:
    """Train CellOT (Bunne et al., 2023) by ott-jax's solver, on 50 principal components.

    As in the paper, two input-convex networks of four layers of 64 play a minimax game, with ten
    inner steps and batches of 256. The predicted change is added to each cell's own expression.
    """
    pca = PCA(50, random_state=0).fit(np.vstack(control + treated))
    source, target = (pca.transform(np.vstack(side)) for side in (control, treated))
    adam: Any = optax.adam(rate, b1=0.5, b2=0.9)  # ott-jax annotates it as a state
    solver = W2NeuralDual(
        50,
        ConvexNetwork(),
        ConvexNetwork(),
        optimizer_f=adam,
        optimizer_g=adam,
        num_inner_iters=10,
        parallel_updates=False,
        pos_weights=False,
        conjugate_solver=None,
        amortization_loss="objective",
    )
    rng = np.random.default_rng(0)

    def batches(cells: np.ndarray) -> Iterator[Array]:
        while True:
            yield jax.device_put(cells[rng.integers(len(cells), size=256)])

    for done, wanted in itertools.pairwise([0, *steps]):
        solver.num_train_iters = wanted - done
        # The network that takes the inner steps is the one that transports, as in the paper.
        with contextlib.redirect_stderr(io.StringIO()):  # the solver always draws a bar
            potentials = solver(batches(target), batches(source), batches(target), batches(source))
        assert not isinstance(potentials, tuple)

        def predict(cells: Cells, transport: Callable = potentials.transport) -> Cells:
            z = pca.transform(cells)
            change = np.asarray(transport(jnp.asarray(z), forward=False)) - z
            return np.maximum(cells + change @ pca.components_, 0)

        yield predict


class Autoencoder(nnx.Module):
    """The variational autoencoder of scGen: two layers of 800 each way, and a code of 100."""

    def __init__(self, genes: int, rngs: nnx.Rngs) -> None:
        def layers(*sizes: int) -> nnx.Sequential:
            hidden = []
            for wide, narrow in itertools.pairwise(sizes[:-1]):
                hidden.append(nnx.Linear(wide, narrow, rngs=rngs))
                hidden.append(nnx.BatchNorm(narrow, rngs=rngs))
                hidden += [nnx.leaky_relu, nnx.Dropout(0.2, rngs=rngs)]
            return nnx.Sequential(*hidden, nnx.Linear(*sizes[-2:], rngs=rngs))

        self.encoder = layers(genes, 800, 800, 200)
        self.decoder = layers(100, 800, 800, genes)

    def loss(self, cells: Float[Array, "cells genes"], key: PRNGKeyArray) -> Float[Array, ""]:
        """Return the squared error of the reconstruction, plus a small share of the divergence."""
        mean, log_variance = jnp.split(self.encoder(cells), 2, axis=1)
        code = mean + jnp.exp(log_variance / 2) * jax.random.normal(key, mean.shape)
        divergence = (jnp.exp(log_variance) + mean**2 - 1 - log_variance).sum(1) / 2
        return jnp.mean(((self.decoder(code) - cells) ** 2).sum(1) + 5e-5 * divergence)


def scgen(
    control: list[Cells], treated: list[Cells], rate: float, steps: Sequence[int]
) -> Iterator[Predict]:
    """Train scGen (Lotfollahi et al., 2019), which adds the mean change of the code to a cell's."""
    cells = np.vstack(control + treated)
    model = Autoencoder(cells.shape[1], nnx.Rngs(0))
    optimizer = nnx.Optimizer(model, optax.adam(rate), wrt=nnx.Param)
    rng = np.random.default_rng(0)

    def codes(populations: list[Cells]) -> list[Array]:
        return [model.encoder(x)[:, :100] for x in populations]

    def predict(cells: Cells) -> Cells:
        before, after = (
            sum(code.mean(0) for code in codes(side)) / len(side) for side in (control, treated)
        )
        return np.maximum(model.decoder(codes([cells])[0] + after - before), 0)

    for done, wanted in itertools.pairwise([0, *steps]):
        model.train()
        for step in range(done, wanted):
            _update(model, optimizer, cells[rng.integers(len(cells), size=32)], step)
        model.eval()
        yield predict


@nnx.jit
def _update(model: Autoencoder, optimizer: nnx.Optimizer, cells: Cells, step: int) -> None:
    optimizer.update(
        model, nnx.grad(Autoencoder.loss)(model, jnp.asarray(cells), jax.random.key(step))
    )

"""The formulas again, in NumPy and float64, sharing no code with mtt."""

import numpy as np
from scipy.special import expit, logsumexp


def f64(*arrays):
    return [np.asarray(array, np.float64) for array in arrays]


def assert_close(actual, expected, tolerance=2e-5):
    """The error is at most `tolerance` times the largest expected entry, or times 1."""
    actual, expected = f64(actual, expected)
    assert actual.shape == expected.shape
    assert np.isfinite(expected).all()
    scale = max(1.0, np.abs(expected).max(initial=0))
    np.testing.assert_allclose(actual, expected, rtol=0, atol=tolerance * scale)


def _densities(q, k, w, query_times, key_times):
    """exp(logit) over its integral, (H, m, n): attention's density with respect to w."""
    logits = np.einsum("mhk,nhk->hmn", q, k) / np.sqrt(q.shape[-1])
    seen = np.ones(logits.shape[1:], bool)
    if query_times is not None:
        seen = np.asarray(key_times)[None, :] <= np.asarray(query_times)[:, None]
    e = np.exp(logits - logits.max(-1, keepdims=True)) * seen
    total = (e * w).sum(-1, keepdims=True)
    return np.divide(e, total, out=np.zeros_like(e), where=total > 0)


def attention(q, k, v, w, query_times=None, key_times=None):
    q, k, v, w = f64(q, k, v, w)
    return np.einsum("hmn,n,nhd->mhd", _densities(q, k, w, query_times, key_times), w, v)


def attention_gradients(g, q, k, v, w, query_times=None, key_times=None):
    """The gradients of <g, attention> in q, k, v and w, derived by hand."""
    g, q, k, v, w = f64(g, q, k, v, w)
    r = _densities(q, k, w, query_times, key_times)
    out = attention(q, k, v, w, query_times, key_times)
    gain = np.einsum("mhd,nhd->hmn", g, v) - np.einsum("mhd,mhd->hm", g, out)[..., None]
    ds = r * w * gain / np.sqrt(q.shape[-1])
    return (
        np.einsum("hmn,nhk->mhk", ds, k),
        np.einsum("hmn,mhk->nhk", ds, q),
        np.einsum("hmn,mhd->nhd", r * w, g),
        (r * gain).sum((0, 1)),
    )


def _visible_shares(m, w, query_times, key_times):
    """(m, n): 1 over the weight that a query sees, at the keys that it sees."""
    seen = np.ones((m, len(w)))
    if query_times is not None:
        seen *= np.asarray(key_times)[None, :] <= np.asarray(query_times)[:, None]
    total = (seen @ w)[:, None]
    return np.divide(seen, total, out=np.zeros_like(seen), where=total > 0)


def log_mass(q, k, w, query_times=None, key_times=None):
    q, k, w = f64(q, k, w)
    logits = np.einsum("mhk,nhk->mhn", q, k) / np.sqrt(q.shape[-1])
    shares = w * _visible_shares(len(q), w, query_times, key_times)
    with np.errstate(divide="ignore"):
        return logsumexp(logits + np.log(shares)[:, None], axis=-1)


def log_mass_gradients(g, q, k, w, query_times=None, key_times=None):
    """The gradients of <g, log_mass> in q, k and w, derived by hand."""
    g, q, k, w = f64(g, q, k, w)
    r = _densities(q, k, w, query_times, key_times) * g.T[..., None]
    ds = r * w / np.sqrt(q.shape[-1])
    return (
        np.einsum("hmn,nhk->mhk", ds, k),
        np.einsum("hmn,mhk->nhk", ds, q),
        r.sum((0, 1)) - g.sum(1) @ _visible_shares(len(q), w, query_times, key_times),
    )


def spatial_attention(space, g, g_log, q, k, v, w, query_times=None, key_times=None):
    """The averages and log-masses with a distance in the logits, and then their four gradients."""
    g, g_log, q, k, v, w = f64(g, g_log, q, k, v, w)
    offsets = k[None, :, :, :space] - q[:, None, :, :space]  # (m, n, H, space)
    root = np.sqrt(q.shape[-1] - space)
    logits = np.einsum("mhk,nhk->mnh", q[..., space:], k[..., space:]) / root
    logits -= (offsets**2).sum(-1)
    shares = _visible_shares(len(q), w, query_times, key_times)[..., None]
    logs = logsumexp(logits, b=shares * w[:, None], axis=1)
    r = shares * np.exp(np.minimum(logits - logs[:, None], 300))
    out = np.einsum("mnh,n,nhd->mhd", r, w, v)
    gain = np.einsum("mhd,nhd->mnh", g, v) + (g_log - (g * out).sum(-1))[:, None]
    ds = r * w[:, None] * gain
    pull = 2 * ds[..., None] * offsets
    dq = [pull.sum(1), np.einsum("mnh,nhk->mhk", ds, k[..., space:]) / root]
    dk = [-pull.sum(0), np.einsum("mnh,mhk->nhk", ds, q[..., space:]) / root]
    dv = np.einsum("mnh,n,mhd->nhd", r, w, g)
    dw = (r * gain - shares * g_log[:, None]).sum((0, 2))
    return out, logs, np.concatenate(dq, -1), np.concatenate(dk, -1), dv, dw


def geometric_heads(q, k, v, w, x, y, log_gamma, query_times=None, key_times=None):
    """share × (the average of v, that of √γ (y − x), 1), where share = Z / (Z + 1)."""
    q, k, v, w, x, y, log_gamma = f64(q, k, v, w, x, y, log_gamma)
    offsets = np.exp(log_gamma / 2)[:, None] * (y - x[:, None])[:, :, None]  # (m, n, H, space)
    logits = np.einsum("mhk,nhk->mnh", q, k) / np.sqrt(q.shape[-1]) - (offsets**2).sum(-1)
    mass = (w * _visible_shares(len(q), w, query_times, key_times))[..., None] * np.exp(logits)
    Z = mass.sum(1)[..., None]
    sums = [np.einsum("mnh,nhd->mhd", mass, v), np.einsum("mnh,mnhd->mhd", mass, offsets), Z]
    return np.concatenate(sums, -1) / (Z + 1)


def gamma(Q, K, V, W, points, weights, x):
    """Γ_θ(μ, x), one query and one head at a time."""
    Q, K, V, W, points, weights, x = f64(Q, K, V, W, points, weights, x)
    out = x.copy()
    for i, query in enumerate(x):
        for h in range(len(Q)):
            e = weights * np.exp(points @ K[h].T @ Q[h] @ query / np.sqrt(Q.shape[1]))
            out[i] += W[h] @ V[h] @ (e @ points) / e.sum()
    return out


def linear_layer(x, matrix, bias, before, epsilon):
    x, matrix, bias = f64(x, matrix, bias)
    if before == "standardise":
        x = (x - x.mean(1, keepdims=True)) / np.sqrt(x.var(1, keepdims=True) + epsilon)
    if before == "rms":
        x = x / np.sqrt((x**2).mean(1, keepdims=True) + epsilon)
    if before == "gate":
        x = x[:, : len(matrix)] * x[:, len(matrix) :] * expit(x[:, len(matrix) :])
    if before == "gelu":
        x = x * (1 + np.tanh(np.sqrt(2 / np.pi) * (x + 0.044715 * x**3))) / 2
    return x @ matrix + bias


def derivative(f, x, direction, step=1e-6):
    """A central difference."""
    x, direction = f64(x, direction)
    return (f(x + step * direction) - f(x - step * direction)) / (2 * step)


def _head_weights(kind, q, k, w, own_queries, iterations):
    """What one head of the kind gives to each atom's value, (m, n). w has a row for each query."""
    root = np.sqrt(q.shape[-1])
    scores = q @ k.T / root
    if kind == "Sigmoid":
        return w * expit(scores)
    if kind == "L2":
        scores = -((q[:, None] - k) ** 2).sum(-1) / root
    if kind == "Sinkhorn":
        among_atoms = own_queries @ k.T / root
        g = np.zeros(len(k))
        for _ in range(iterations - 1):
            f = -logsumexp(among_atoms + g, b=w[0], axis=1)
            g = -logsumexp(among_atoms.T + f, b=w[0], axis=1)
        scores = scores + g
    scores = np.where(w > 0, scores, -1e300)
    e = w * np.exp(scores - scores.max(1, keepdims=True))
    return e / np.where(w.any(1), e.sum(1), 1)[:, None]


def mixed(kind, theta, points, weights, x, times=(None, None), iterations=5):
    """Σₕ Wʰ headₕ for the class of this name. `times` are the queries' and the atoms'."""
    points, weights, x = f64(points, weights, x)
    w = weights * _visible_shares(len(x), weights, *times)
    out = np.zeros_like(x)
    for Q, K, V, W in zip(*f64(*theta), strict=True):
        shares = _head_weights(kind, x @ Q.T, points @ K.T, w, points @ Q.T, iterations)
        out += shares @ points @ V.T @ W.T
    return out

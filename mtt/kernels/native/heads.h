// Packs one head of XLA's arrays for the tiles, and unpacks what they return.
//
// Packing is linear in the atoms, so it is where the irregular work goes: dropping dead keys,
// sorting by time, and sharing a head between threads.
#pragma once

#include <algorithm>
#include <cfloat>
#include <cmath>
#include <vector>

#include "floats.h"

namespace mtt {

constexpr float kWild = 1e15f, kSmallestBias = -60;  // see _LARGE and _SMALL in _softmax.py
constexpr float kRootOfLog2e = 1.20112241f;
constexpr Index kStripe = 192;  // whole tiles on every instruction set

// One head's rows in an array of shape (atoms, heads, dim).
template <class T>
struct Rows {
  T* data;
  Index stride;
  T* operator[](Index row) const { return data + row * stride; }
  Rows from(Index row) const { return {data ? (*this)[row] : nullptr, stride}; }
  Rows columns_from(Index column) const { return {data + column, stride}; }
};

struct Inputs {
  Index m, n, key_dim, value_dim;
  Rows<const float> q, k, v;
  const float* weights;
  const std::int32_t *query_times, *key_times;  // null unless causal
  Index space = 0;                              // the leading entries of q and k that are places

  bool dead(Index j) const { return std::fabs(weights[j]) < FLT_MIN; }
  float scale() const { return 1 / std::sqrt(float(key_dim - space)); }
};

// Part `index` of `count` takes every count-th stripe, which balances a causal triangle.
struct Part {
  Index index = 0, count = 1;
};

// The rows that `keep` accepts and that fall to this part, in order of time.
template <class Keep>
std::vector<Index> select(Index count, const std::int32_t* times, Part part, Keep keep) {
  std::vector<Index> rows(count);
  Index found = 0;
  for (Index i = 0; i < count; ++i) {
    rows[found] = i;
    found += keep(i);
  }
  rows.resize(found);
  const auto earlier = [times](Index a, Index b) { return times[a] < times[b]; };
  if (times && !std::is_sorted(rows.begin(), rows.end(), earlier)) {
    std::stable_sort(rows.begin(), rows.end(), earlier);
  }
  if (part.count > 1) {
    Index kept = 0;
    for (Index i = 0; i < Index(rows.size()); ++i) {
      if (i / kStripe % part.count == part.index) rows[kept++] = rows[i];
    }
    rows.resize(kept);
  }
  return rows;
}

inline void copy_scaled(const float* from, Index size, float factor, float* to) {
  for (Index c = 0; c < size; ++c) to[c] = factor * from[c];
}

inline bool bounded(const float* row, Index size, float bound) {
  int inside = 1;
  for (Index c = 0; c < size; ++c) inside &= std::fabs(row[c]) <= bound;
  return inside;
}

// Some rows of XLA's arrays, in the order in which they are packed.
struct Selection {
  const Tiles& tiles;
  const std::vector<Index> rows;

  void pack(Rows<const float> from, Index width, Target to, float factor = 1) const {
    tiles.copy(rows.size(), width, {from.data, from.stride, rows.data()}, to, factor);
  }
  void unpack(Source from, Index width, Rows<float> to, float factor = 1) const {
    tiles.copy(rows.size(), width, from, {to.data, to.stride, rows.data()}, factor);
  }
};

struct Packed {
  const Selection queries, keys;
  const Index m, n, K, D, space, stride;
  std::vector<Index> reach;
  Floats q, k, v, bias, share, scratch;

  Packed(const Tiles& tiles, const Inputs& in, Part query_part, Part key_part, bool keep_dead)
      : queries{tiles, select(in.m, in.query_times, query_part, [](Index) { return true; })},
        keys{tiles, select(in.n, in.key_times, key_part,
                           [&](Index j) { return keep_dead || !in.dead(j); })},
        m(queries.rows.size()), n(keys.rows.size()), K(in.key_dim), D(in.value_dim),
        space(in.space), stride((K + (space > 0) + tiles.lanes - 1) / tiles.lanes * tiles.lanes),
        reach(m, n),
        q(m * K), k(n * stride), v(n * D), bias(n), share(n), scratch(2 * (K + D) * kMaxTile) {
    if (K < stride) std::fill_n(+k, n * stride, 0.0f);
    queries.pack(in.q.columns_from(space), K - space, {q + space, K}, kLog2e * in.scale());
    keys.pack(in.k.columns_from(space), K - space, {k + space, stride});
    if (space) {
      queries.pack(in.q, space, {q, K}, kRootOfLog2e);
      keys.pack(in.k, space, {k, stride}, kRootOfLog2e);
      for (Index j = 0; j < n; ++j) k[j * stride + K] = 1;  // for the sum of ds in dq
    }
    keys.pack(in.v, D, {v, D});
    for (Index j = 0; j < n; ++j) bias[j] = in.weights[keys.rows[j]];
    tiles.logs(n, bias);
    std::fill_n(+share, n, 1.0f);
    if (keep_dead) disarm_dead(in);
    if (in.key_times) hide_the_future(in);
  }

  Head head() const { return {m, n, K, D, space, stride, q, k, v, bias, reach.data(), scratch}; }

 private:
  void disarm_dead(const Inputs& in) {
    for (Index j = 0; j < n; ++j) {
      if (!in.dead(keys.rows[j])) continue;
      float *key = k + j * stride, *value = v + j * D;
      bias[j] = share[j] = 0;
      if (!bounded(key, K, kWild) || !bounded(value, D, kWild)) {
        std::fill_n(key, K, 0.0f);
        std::fill_n(value, D, 0.0f);
      }
    }
  }

  void hide_the_future(const Inputs& in) {
    for (Index i = 0, seen = 0; i < m; ++i) {
      while (seen < n && in.key_times[keys.rows[seen]] <= in.query_times[queries.rows[i]]) ++seen;
      reach[i] = seen;
    }
    // A mask cannot hide a NaN value, as 0 * NaN is NaN. It can hide a NaN logit.
    for (Index j = 0; j < n; ++j) {
      if (bounded(v + j * D, D, FLT_MAX)) continue;
      std::fill_n(v + j * D, D, 0.0f);
      bias[j] = NAN;
    }
  }
};

struct ForwardOutputs {
  Rows<float> out, peak, mass;
};

inline void forward_head(const Tiles& tiles, const Inputs& in, Part part, ForwardOutputs to) {
  const Packed packed(tiles, in, part, Part{}, /*keep_dead=*/false);
  const Index m = packed.m, D = packed.D;
  Floats out(m * D), peak(m), mass(m);
  tiles.forward(packed.head(), {out, peak, mass});
  packed.queries.unpack({out, D}, D, to.out);
  for (Index i = 0; i < m; ++i) {
    const Index row = packed.queries.rows[i];
    *to.peak[row] = peak[i];
    *to.mass[row] = mass[i];
  }
}

struct Residuals {
  Rows<const float> out, peak, mass, cotangent;
  Rows<const float> log_cotangent{};  // of log(sum of w exp(logit)); null if that is not used

  float log_cotangent_at(Index row) const { return log_cotangent.data ? *log_cotangent[row] : 0; }
};

struct BackwardOutputs {
  Rows<float> dq, dk, dv, dw;
};

// Turns the sums of ds y, over packed places y, into factor times the gradient of -|x - y|^2 in x.
// `total` is the sum of ds.
inline void towards(const float* x, Index space, float total, float factor, float* sums) {
  for (Index d = 0; d < kMostSpace; ++d) {  // a fixed count, which the compiler unrolls
    if (d < space) sums[d] = 2 / kRootOfLog2e * factor * (sums[d] - total * x[d]);
  }
}

// Writes this part's term of dq for every query, and dk, dv and dw for this part's keys.
inline void backward_head(const Tiles& tiles, const Inputs& in, Residuals from, Part part,
                          bool wants_dw, BackwardOutputs to) {
  const Packed packed(tiles, in, Part{}, part, /*keep_dead=*/wants_dw);
  const Index m = packed.m, n = packed.n, K = packed.K, D = packed.D;
  Floats g(m * D), out(m * D), delta(m), peak(m), mass(m), dk(n * K), dv(n * D), dw(n);
  const Floats dq = Floats::zeros(m * packed.stride);
  packed.queries.pack(from.cotangent, D, {g, D});
  packed.queries.pack(from.out, D, {out, D});
  for (Index i = 0; i < m; ++i) {
    const Index row = packed.queries.rows[i];
    delta[i] = from.log_cotangent_at(row);
    peak[i] = *from.peak[row];
    mass[i] = *from.mass[row];
  }
  for (Index j = 0; j < n; ++j) {
    if (packed.bias[j] < kSmallestBias) {
      packed.share[j] = std::exp2(packed.bias[j] - kSmallestBias);
      packed.bias[j] = kSmallestBias;
    }
  }

  tiles.backward(packed.head(), {g, delta, out, mass, peak, packed.share, dq, dk, dv, dw});

  const float root = 1 / in.scale();  // this and kLog2e cancel the factors of the unpacking
  for (Index i = 0; in.space && i < m; ++i) {
    float* sums = dq + i * packed.stride;
    towards(packed.q + i * K, in.space, sums[K], root, sums);
  }
  for (Index j = 0; in.space && j < n; ++j) {
    const float total = packed.share[j] == 0 ? 0 : packed.share[j] * dw[j];
    towards(packed.k + j * packed.stride, in.space, total, kLog2e, dk + j * K);
  }
  packed.queries.unpack({dq, packed.stride}, K, to.dq, in.scale());
  packed.keys.unpack({dk, K}, K, to.dk, 1 / kLog2e);
  packed.keys.unpack({dv, D}, D, to.dv);
  for (Index j = 0; j < n; ++j) {
    const Index row = packed.keys.rows[j];
    *to.dw[row] = in.dead(row) ? dw[j] : dw[j] * (packed.share[j] / in.weights[row]);
  }
  if (wants_dw || part.index > 0) return;
  for (Index row = 0; row < in.n; ++row) {
    if (!in.dead(row)) continue;
    std::fill_n(to.dk[row], K, 0.0f);
    std::fill_n(to.dv[row], D, 0.0f);
    *to.dw[row] = 0;
  }
}

}  // namespace mtt

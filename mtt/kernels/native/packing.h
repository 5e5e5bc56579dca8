// Packs one head of XLA's arrays for the tiles.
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

// The places x of the queries and y of the keys, which add -gamma |x - y|^2 to the logits.
//
// A geometric head returns share * (the average of v, that of sqrt(gamma) (y - x), 1), where
// share = Z / (Z + 1), and Z is the sum of w exp(logit) over the total weight that the query sees.
struct Places {
  Index space = 0;
  Rows<const float> x{}, y{};
  float root_gamma = 1;
  bool geometric = false;
  // The log of each query's total. If the keys are cut into slices, only the first slice has them,
  // so that what belongs to the queries alone counts once.
  const float* log_totals = nullptr;
};

struct Inputs {
  Index m, n, key_dim, value_dim;
  Rows<const float> q, k, v;
  const float* weights;
  const std::int32_t *query_times, *key_times;  // null unless causal
  Places places{};

  bool dead(Index j) const { return std::fabs(weights[j]) < FLT_MIN; }
  float scale() const { return 1 / std::sqrt(float(key_dim)); }
  Index out_dim() const { return places.geometric ? value_dim + places.space + 1 : value_dim; }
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

inline Index padded_key(const Tiles& tiles, Index size) {
  const Index unit = size < kMaxLanes ? kQuad : tiles.lanes;
  return (size + unit - 1) / unit * unit;
}

// A packed query or key begins with its place. In a geometric head, a packed value ends with it.
struct Packed {
  const Selection queries, keys;
  const Index m, n, space, K, D, stride;
  std::vector<Index> reach;
  Floats q, k, v, bias, factor, scratch;

  Packed(const Tiles& tiles, const Inputs& in, Part query_part, Part key_part, bool keep_dead)
      : queries{tiles, select(in.m, in.query_times, query_part, [](Index) { return true; })},
        keys{tiles, select(in.n, in.key_times, key_part,
                           [&](Index j) { return keep_dead || !in.dead(j); })},
        m(queries.rows.size()), n(keys.rows.size()), space(in.places.space),
        K(space + in.key_dim), D(in.value_dim + (in.places.geometric ? space : 0)),
        stride(padded_key(tiles, K + (space > 0))), reach(m, n), q(m * K), k(n * stride),
        v(n * D), bias(n), factor(n), scratch(2 * (stride + D) * kMaxTile) {
    if (K < stride) std::fill_n(+k, n * stride, 0.0f);
    queries.pack(in.q, in.key_dim, {q + space, K}, kLog2e * in.scale());
    keys.pack(in.k, in.key_dim, {k + space, stride});
    keys.pack(in.v, in.value_dim, {v, D});
    if (space) pack_places(in);
    for (Index j = 0; j < n; ++j) bias[j] = in.weights[keys.rows[j]];
    tiles.logs(n, bias);
    std::fill_n(+factor, n, 1.0f);
    if (keep_dead) disarm_dead(in);
    if (in.key_times) hide_the_future(in);
  }

  Head head() const { return {m, n, K, D, space, stride, q, k, v, bias, reach.data(), scratch}; }

 private:
  void pack_places(const Inputs& in) {
    const float scale = kRootOfLog2e * in.places.root_gamma;
    queries.pack(in.places.x, space, {q, K}, scale);
    keys.pack(in.places.y, space, {k, stride}, scale);
    if (in.places.geometric) keys.pack(in.places.y, space, {v + in.value_dim, D}, scale);
    for (Index j = 0; j < n; ++j) k[j * stride + K] = 1;  // for the sum of ds in dq
  }

  void disarm_dead(const Inputs& in) {
    for (Index j = 0; j < n; ++j) {
      if (!in.dead(keys.rows[j])) continue;
      float *key = k + j * stride, *value = v + j * D;
      bias[j] = factor[j] = 0;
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

}  // namespace mtt

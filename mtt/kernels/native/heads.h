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

constexpr float kWild = 1e15f, kSmallestBias = -60;  // see _WILD and _SMALL in _softmax.py
constexpr Index kStripe = 192;  // whole tiles on every instruction set

// One head's rows in an array of shape (atoms, heads, dim).
template <class T>
struct Rows {
  T* data;
  Index stride;
  T* operator[](Index row) const { return data + row * stride; }
};

struct Inputs {
  Index m, n, key_dim, value_dim;
  Rows<const float> q, k, v;
  const float* weights;
  const std::int32_t *query_times, *key_times;  // null unless causal

  bool dead(Index j) const { return std::fabs(weights[j]) < FLT_MIN; }
  float scale() const { return 1 / std::sqrt(float(key_dim)); }
};

// Part `index` of `count` takes every count-th stripe, which balances a causal triangle.
struct Part {
  Index index = 0, count = 1;
};

// The rows that `keep` accepts and that fall to this part, in order of time.
template <class Keep>
std::vector<Index> select(Index count, const std::int32_t* times, Part part, Keep keep) {
  std::vector<Index> rows;
  rows.reserve(count);
  for (Index i = 0; i < count; ++i) {
    if (keep(i)) rows.push_back(i);
  }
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

struct Packed {
  const std::vector<Index> queries, keys;
  const Index m, n, K, D, stride;
  std::vector<Index> reach;
  Floats q, k, v, bias, share, scratch;

  Packed(const Inputs& in, Index lanes, Part query_part, Part key_part, bool keep_dead)
      : queries(select(in.m, in.query_times, query_part, [](Index) { return true; })),
        keys(select(in.n, in.key_times, key_part,
                    [&](Index j) { return keep_dead || !in.dead(j); })),
        m(queries.size()), n(keys.size()), K(in.key_dim), D(in.value_dim),
        stride((K + lanes - 1) / lanes * lanes), reach(m),
        q(m * K), k(n * stride), v(n * D), bias(n), share(n), scratch(2 * (K + D) * kMaxTile) {
    Index seen = in.key_times ? 0 : n;
    for (Index i = 0; i < m; ++i) {
      copy_scaled(in.q[queries[i]], K, kLog2e * in.scale(), q + i * K);
      while (seen < n && in.key_times[keys[seen]] <= in.query_times[queries[i]]) ++seen;
      reach[i] = seen;
    }
    for (Index j = 0; j < n; ++j) pack_key(in, j);
  }

  Head head() const { return {m, n, K, D, stride, q, k, v, bias, reach.data(), scratch}; }

 private:
  void pack_key(const Inputs& in, Index j) {
    const Index row = keys[j];
    float *key = k + j * stride, *value = v + j * D;
    copy_scaled(in.k[row], K, 1, key);
    copy_scaled(in.v[row], D, 1, value);
    std::fill(key + K, key + stride, 0.0f);
    if (in.dead(row)) {
      bias[j] = share[j] = 0;
      if (!bounded(key, K, kWild) || !bounded(value, D, kWild)) {
        std::fill_n(key, K, 0.0f);
        std::fill_n(value, D, 0.0f);
      }
      return;
    }
    bias[j] = std::log2(in.weights[row]);
    share[j] = 1;
    // A mask cannot hide a NaN value, as 0 * NaN is NaN. It can hide a NaN logit.
    if (in.key_times && !bounded(value, D, FLT_MAX)) {
      std::fill_n(value, D, 0.0f);
      bias[j] = NAN;
    }
  }
};

struct ForwardOutputs {
  Rows<float> out, peak, mass;
};

inline void forward_head(const Tiles& tiles, const Inputs& in, Part part, ForwardOutputs to) {
  const Packed packed(in, tiles.lanes, part, Part{}, /*keep_dead=*/false);
  const Index m = packed.m, D = packed.D;
  Floats out(m * D), peak(m), mass(m);
  tiles.forward(packed.head(), {out, peak, mass});
  for (Index i = 0; i < m; ++i) {
    const Index row = packed.queries[i];
    copy_scaled(out + i * D, D, 1, to.out[row]);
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

// Writes this part's term of dq for every query, and dk, dv and dw for this part's keys.
inline void backward_head(const Tiles& tiles, const Inputs& in, Residuals from, Part part,
                          bool wants_dw, BackwardOutputs to) {
  const Packed packed(in, tiles.lanes, Part{}, part, /*keep_dead=*/wants_dw);
  const Index m = packed.m, n = packed.n, K = packed.K, D = packed.D;
  Floats g(m * D), delta(m), peak(m), dk(n * K), dv(n * D), dw(n);
  const Floats dq = Floats::zeros(m * packed.stride);
  for (Index i = 0; i < m; ++i) {
    const Index row = packed.queries[i];
    const float mass = *from.mass[row];
    copy_scaled(from.cotangent[row], D, mass == 0 ? 0 : 1 / mass, g + i * D);
    delta[i] = tiles.dot(g + i * D, from.out[row], D);
    if (mass != 0) delta[i] -= from.log_cotangent_at(row) / mass;
    peak[i] = *from.peak[row];
  }
  for (Index j = 0; j < n; ++j) {
    if (packed.bias[j] < kSmallestBias) {
      packed.share[j] = std::exp2(packed.bias[j] - kSmallestBias);
      packed.bias[j] = kSmallestBias;
    }
  }

  tiles.backward(packed.head(), {g, delta, peak, packed.share, dq, dk, dv, dw});

  for (Index i = 0; i < m; ++i) {
    copy_scaled(dq + i * packed.stride, K, in.scale(), to.dq[packed.queries[i]]);
  }
  for (Index j = 0; j < n; ++j) {
    const Index row = packed.keys[j];
    copy_scaled(dk + j * K, K, 1 / kLog2e, to.dk[row]);
    copy_scaled(dv + j * D, D, 1, to.dv[row]);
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

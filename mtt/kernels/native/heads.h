// The two passes of one head: each packs it, calls the tiles, and unpacks what they return.
#pragma once

#include "packing.h"

namespace mtt {

struct ForwardOutputs {
  Rows<float> out, peak, mass;
};

inline void forward_head(const Tiles& tiles, const Inputs& in, Part part, ForwardOutputs to) {
  const Packed packed(tiles, in, part, Part{}, /*keep_dead=*/false);
  const Index m = packed.m, width = in.out_dim();
  const Places& places = in.places;
  Floats out(m * width), peak(m), mass(m), sinks(m);
  for (Index i = 0; places.geometric && i < m; ++i) {
    sinks[i] = places.log_totals ? kLog2e * places.log_totals[packed.queries.rows[i]] : -INFINITY;
  }
  tiles.forward(packed.head(), {out, peak, mass, places.geometric ? +sinks : nullptr});
  packed.queries.unpack({out, width}, width, to.out);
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
  Rows<float> dx{}, dy{};  // through the logits and the values, but not through the x of y - x
};

// A geometric head is attention with a sink, on the values u = (v, sqrt(gamma) (y - x), 1). With p
// the attention, g the cotangent and ds = p <g, u - out>, its gradient in log(gamma) is
//
//   (the sum over i of <g, out> / 2 in the offsets) - (that over i, j of ds gamma |x - y|^2).
//
// This returns the first sum.
inline double through_offsets(const Packed& packed, const float* g, const float* out) {
  const Index D = packed.D;
  double sum = 0;
  for (Index i = 0; i < packed.m; ++i) {
    float term = 0;
    for (Index d = D - packed.space; d < D; ++d) term += g[i * D + d] * out[i * D + d];
    sum += term;
  }
  return sum / 2;
}

// The tiles know only the packed values (v, y). So the offsets take on their scale, and the terms
// of <g, u - out> that are the same for all keys move into delta.
inline void restate_for_tiles(const Packed& packed, const Residuals& from, float* g, float* out,
                              float* delta) {
  const Index D = packed.D, offsets = D - packed.space;
  for (Index i = 0; i < packed.m; ++i, g += D, out += D) {
    const Index row = packed.queries.rows[i];
    const float share = from.out[row][D];
    float constant = from.cotangent[row][D] * (1 - share);
    for (Index d = 0; d < packed.space; ++d) {
      g[offsets + d] *= 1 / kRootOfLog2e;
      out[offsets + d] *= kRootOfLog2e;
      constant -= g[offsets + d] * packed.q[i * packed.K + d];
    }
    delta[i] = constant;
  }
}

// Writes dx and dy, from the sums of ds times the other side's places.
inline void pull_places(const Packed& packed, const Inputs& in, const Gradients& sums,
                        BackwardOutputs to) {
  const Index K = packed.K, space = packed.space;
  const float by_logit = 2 / kRootOfLog2e * in.places.root_gamma;
  const float by_value = kRootOfLog2e * in.places.root_gamma;
  for (Index i = 0; i < packed.m; ++i) {
    const float *x = packed.q + i * K, *y = sums.dq + i * packed.stride, total = y[K];
    float* dx = to.dx[packed.queries.rows[i]];
    for (Index d = 0; d < space; ++d) dx[d] = by_logit * (y[d] - total * x[d]);
  }
  for (Index j = 0; j < packed.n; ++j) {
    const float *x = sums.dk + j * K, *y = packed.k + j * packed.stride;
    const float* dv = sums.dv + j * packed.D + in.value_dim;
    const float total = packed.factor[j] == 0 ? 0 : packed.factor[j] * sums.dw[j];
    float* dy = to.dy[packed.keys.rows[j]];
    for (Index d = 0; d < space; ++d) {
      dy[d] = by_logit * (x[d] - total * y[d]) + (in.places.geometric ? by_value * dv[d] : 0);
    }
  }
}

// Writes this part's terms of dq and dx for every query, and the rest for this part's keys.
// Returns its term of the gradient in log(gamma).
inline double backward_head(const Tiles& tiles, const Inputs& in, Residuals from, Part part,
                            bool wants_dw, BackwardOutputs to) {
  const Packed packed(tiles, in, Part{}, part, /*keep_dead=*/wants_dw);
  const Index m = packed.m, n = packed.n, K = packed.K, D = packed.D, space = packed.space;
  Floats g(m * D), out(m * D), delta(m), peak(m), mass(m), dk(n * K), dv(n * D), dw(n), stretch(n);
  const Floats dq = Floats::zeros(m * packed.stride);
  packed.queries.pack(from.cotangent, D, {g, D});
  packed.queries.pack(from.out, D, {out, D});
  for (Index i = 0; i < m; ++i) {
    const Index row = packed.queries.rows[i];
    delta[i] = from.log_cotangent_at(row);
    peak[i] = *from.peak[row];
    mass[i] = *from.mass[row];
  }
  double dlog_gamma = 0;
  if (in.places.geometric) {
    if (in.places.log_totals && part.index == 0) dlog_gamma = through_offsets(packed, g, out);
    restate_for_tiles(packed, from, g, out, delta);
  }
  for (Index j = 0; j < n; ++j) {
    if (packed.bias[j] < kSmallestBias) {
      packed.factor[j] = std::exp2(packed.bias[j] - kSmallestBias);
      packed.bias[j] = kSmallestBias;
    }
  }

  const Gradients sums{g, delta, out, mass, peak, packed.factor, dq, dk, dv, dw, stretch};
  tiles.backward(packed.head(), sums);

  packed.queries.unpack({dq + space, packed.stride}, in.key_dim, to.dq, in.scale());
  packed.keys.unpack({dk + space, K}, in.key_dim, to.dk, 1 / kLog2e);
  packed.keys.unpack({dv, D}, in.value_dim, to.dv);
  if (space) pull_places(packed, in, sums, to);
  for (Index j = 0; j < n; ++j) {
    const Index row = packed.keys.rows[j];
    *to.dw[row] = in.dead(row) ? dw[j] : dw[j] * (packed.factor[j] / in.weights[row]);
    if (space) dlog_gamma -= stretch[j] * (1 / kLog2e);
  }
  if (wants_dw || part.index > 0) return dlog_gamma;
  for (Index row = 0; row < in.n; ++row) {
    if (!in.dead(row)) continue;
    std::fill_n(to.dk[row], in.key_dim, 0.0f);
    std::fill_n(to.dv[row], in.value_dim, 0.0f);
    if (space) std::fill_n(to.dy[row], space, 0.0f);
    *to.dw[row] = 0;
  }
  return dlog_gamma;
}

}  // namespace mtt

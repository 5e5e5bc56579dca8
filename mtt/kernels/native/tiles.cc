// The arithmetic of one head, forward and backward. No array of queries by keys is ever stored.
//
// Each pass puts in the vector lanes the side that it sums for: queries going forward, and keys
// going backward. Nothing is then reduced across lanes. Both passes add up a logit in the same
// order, so they agree to the bit however large it is.

#include "distances.h"
#include "layer_tiles.h"
#include "rows.h"
#include "short_keys.h"

namespace mtt {
namespace {

constexpr Index kBlock = 96;  // rows of logits held at once, to stay in the first-level cache
constexpr float kSaturation = 115.2f;  // log2 of the float32 saturation in measure/_dead.py

// sum = sum * decay + term, by Kahan's method: plain sums drift by 1e-4 over a million keys.
MTT_INLINE void accumulate(Vec& sum, Vec& lost, Vec decay, Vec term) {
  const Vec before = sum * decay, gain = lost * decay + term;
  sum = before + gain;
  lost = gain - (sum - before);
}

// Fills p with the logits of some rows of one side, and those of the other that are in the lanes.
// Any squared distances pass through `distances`, which may be p itself.
template <int W, class Bias>
MTT_INLINE void logits(const Head& head, Index rows, Scalars a, const Vec* lanes, Bias bias,
                       Vec* distances, Vec* p) {
  const auto keep = [&](Index row, int c, Vec logit) { p[row * W + c] = logit; };
  const Index space = head.space;
  if (space == 0) return product<W>(rows, head.key_dim, a, {lanes, W}, bias, keep);
  squared_distances<W>(rows, space, a, lanes, distances);
  product<W>(rows, head.key_dim - space, {a.data + space, a.row_stride, 1}, {lanes + space * W, W},
             [&](Index row, int c) { return bias(row, c) - distances[row * W + c]; }, keep);
}

// Turns the averages of a geometric head into its output, and takes the sinks into the mass.
template <int W>
MTT_INLINE void scale_by_share(const Head& head, const Vec* x, const Vec* sinks, Vec* peak,
                               Vec* mass, Vec* out) {
  const Index D = head.value_dim;
  Vec* places = out + (D - head.space) * W;
  for (int c = 0; c < W; ++c) {
    const Vec top = at_least(peak[c], sinks[c]), found = mass[c] * exp2(peak[c] - top);
    peak[c] = top;
    mass[c] = found + exp2(sinks[c] - top);
    const Vec share = mass[c] == 0 ? Vec{} : found / mass[c];
    for (Index d = 0; d < head.space; ++d) {
      places[d * W + c] = (places[d * W + c] - x[d * W + c]) * (1 / kRootOfLog2e);
    }
    for (Index d = 0; d < D; ++d) out[d * W + c] *= share;
    out[D * W + c] = share;
  }
}

template <int W>
void forward_tile(const Head& head, const Averages& result, Index first) {
  const Index count = smaller(W * kLanes, head.queries - first);
  const Index K = head.key_dim, D = head.value_dim;
  Vec* q = reinterpret_cast<Vec*>(head.scratch);
  Vec *out = q + K * W, *lost = out + D * W;
  to_lanes<W>(head.q + first * K, count, K, K, 0, q);
  for (Index i = 0; i < 2 * D * W; ++i) out[i] = Vec{};

  Vec p[kBlock * W], peak[W], mass[W] = {}, lost_mass[W] = {};
  Ints reach[W] = {};
  for (int c = 0; c < W; ++c) peak[c] = splat(-__FLT_MAX__);
  const Index seen_by_all = head.reach[first], seen_by_any = head.reach[first + count - 1];
  if (seen_by_all < seen_by_any) {
    for (Index i = 0; i < count; ++i) reach[i / kLanes][i % kLanes] = head.reach[first + i];
  }

  for (Index j0 = 0; j0 < seen_by_any; j0 += kBlock) {
    const Index rows = smaller(kBlock, seen_by_any - j0);
    logits<W>(head, rows, {head.k + j0 * head.key_stride, head.key_stride, 1}, q,
              [&](Index j, int) { return splat(head.bias[j0 + j]); }, p, p);
    for (Index j = seen_by_all > j0 ? seen_by_all - j0 : 0; j < rows; ++j) {
      MTT_UNROLL for (int c = 0; c < W; ++c) {
        p[j * W + c] = reach[c] > std::int32_t(j0 + j) ? p[j * W + c] : splat(-kInfinity);
      }
    }

    // The online softmax: what was summed under the old peak decays to the new one.
    Vec top[W], decay[W], sum[W] = {};
    MTT_UNROLL for (int c = 0; c < W; ++c) top[c] = peak[c];
    for (Index j = 0; j < rows; ++j) {
      MTT_UNROLL for (int c = 0; c < W; ++c) top[c] = at_least(p[j * W + c], top[c]);
    }
    for (Index j = 0; j < rows; ++j) {
      MTT_UNROLL for (int c = 0; c < W; ++c) sum[c] += p[j * W + c] = exp2(p[j * W + c] - top[c]);
    }
    MTT_UNROLL for (int c = 0; c < W; ++c) {
      decay[c] = exp2(peak[c] - top[c]);
      accumulate(mass[c], lost_mass[c], decay[c], sum[c]);
      peak[c] = top[c];
    }
    product<W>(
        D, rows, {head.v + j0 * D, 1, D}, {p, W}, [](Index, int) { return Vec{}; },
        [&](Index d, int c, Vec total) {
          accumulate(out[d * W + c], lost[d * W + c], decay[c], total);
        });
  }

  for (int c = 0; c < W; ++c) {
    const Vec inverse = mass[c] == 0 ? Vec{} : 1 / mass[c];
    for (Index d = 0; d < D; ++d) out[d * W + c] *= inverse;
  }
  if (result.sinks) {
    Vec sinks[W];
    to_lanes<W>(result.sinks + first, count, 1, 1, 0, sinks);
    scale_by_share<W>(head, q, sinks, peak, mass, out);
  }
  const Index width = result.sinks ? D + 1 : D;
  from_lanes<W>(out, count, width, result.out + first * width);
  from_lanes<W>(peak, count, 1, result.peak + first);
  from_lanes<W>(mass, count, 1, result.mass + first);
}

// dq += ds k, with the channels in the lanes.
void add_to_dq(const Head& head, Scalars ds, Index rows, Index first_key, Index keys, float* dq) {
  const Index stride = head.key_stride / kLanes;
  for_each_tile(head.key_stride, [&](auto width, Index channel) {
    Vec* sums = reinterpret_cast<Vec*>(dq + channel);
    const Vec* k = reinterpret_cast<const Vec*>(head.k + first_key * head.key_stride + channel);
    product<decltype(width)::value>(
        rows, keys, ds, {k, stride}, [](Index, int) { return Vec{}; },
        [&](Index i, int c, Vec total) { sums[i * stride + c] += total; });
  });
}

template <int W, bool kPlaces>
void backward_tile(const Head& head, const Gradients& grad, Index first, Index first_query) {
  const Index count = smaller(W * kLanes, head.keys - first);
  const Index K = head.key_dim, D = head.value_dim, stride = head.key_stride;
  Vec* k = reinterpret_cast<Vec*>(head.scratch);
  Vec *v = k + stride * W, *dk = v + D * W, *dv = dk + K * W;
  to_lanes<W>(head.k + first * stride, count, stride, stride, 0, k);
  const bool is_short = stride % kLanes != 0;
  const ShortKeys<W> short_keys(k, is_short ? stride : 0);
  to_lanes<W>(head.v + first * D, count, D, D, 0, v);
  for (Index i = 0; i < (K + D) * W; ++i) dk[i] = Vec{};

  constexpr Index kRows = kPlaces ? kBlock / 2 : kBlock;  // as the distances need room too
  Vec p[kRows * W], ds[kRows * W], distances[kRows * W];
  Vec bias[W], factor[W], dw[W] = {}, stretch[W] = {};
  Ints position[W];
  to_lanes<W>(head.bias + first, count, 1, 1, -kInfinity, bias);
  to_lanes<W>(grad.factor + first, count, 1, 1, 0, factor);
  for (int c = 0; c < W; ++c) position[c] = lane_numbers() + std::int32_t(first + c * kLanes);
  const auto zero = [](Index, int) { return Vec{}; };

  for (Index i0 = first_query; i0 < head.queries; i0 += kRows) {
    const Index rows = smaller(kRows, head.queries - i0);
    const float *q = head.q + i0 * K, *g = grad.g + i0 * D;
    logits<W>(head, rows, {q, K, 1}, k, [&](Index, int c) { return bias[c]; }, distances, p);
    product<W>(rows, D, {g, D, 1}, {v, W}, zero,
               [&](Index i, int c, Vec gain) { ds[i * W + c] = gain; });
    for (Index i = 0; i < rows && head.reach[i0 + i] < first + count; ++i) {
      const std::int32_t reach = head.reach[i0 + i];
      MTT_UNROLL for (int c = 0; c < W; ++c) {
        p[i * W + c] = position[c] < reach ? p[i * W + c] : splat(-kInfinity);
      }
    }

    for (int c = 0; c < W; ++c) {
      Vec sum{}, stretched{};
      _Pragma("GCC unroll 4") for (Index i = 0; i < rows; ++i) {
        const Vec e = exp2(at_most(splat(kSaturation), p[i * W + c] - grad.peak[i0 + i]));
        const Vec dp = ds[i * W + c] - grad.delta[i0 + i], attention = e * factor[c];
        sum += e * dp;
        p[i * W + c] = attention;
        ds[i * W + c] = attention * dp;
        if constexpr (kPlaces) {  // a distance that has overflowed must not turn a zero into NaN
          stretched += ds[i * W + c] * at_most(splat(__FLT_MAX__), distances[i * W + c]);
        }
      }
      dw[c] += sum;
      stretch[c] += stretched;
    }

    product<W>(D, rows, {g, 1, D}, {p, W}, zero,
               [&](Index d, int c, Vec total) { dv[d * W + c] += total; });
    product<W>(K, rows, {q, 1, K}, {ds, W}, zero,
               [&](Index d, int c, Vec total) { dk[d * W + c] += total; });
    float* dq = grad.dq + i0 * stride;
    if (is_short) {
      short_keys.add_to_dq(ds, rows, dq);
    } else {
      add_to_dq(head, {reinterpret_cast<float*>(ds), W * kLanes, 1}, rows, first, count, dq);
    }
  }

  from_lanes<W>(dk, count, K, grad.dk + first * K);
  from_lanes<W>(dv, count, D, grad.dv + first * D);
  from_lanes<W>(dw, count, 1, grad.dw + first);
  if constexpr (kPlaces) from_lanes<W>(stretch, count, 1, grad.stretch + first);
}

// Sets g and delta. The dot product is rounded as dp's is, so that where one key takes all the
// attention, dp is exactly zero, and not rounding noise.
void divide_by_mass(const Head& head, const Gradients& grad) {
  const Index D = head.value_dim;
  Vec *g = reinterpret_cast<Vec*>(head.scratch), *out = g + D;
  for (Index first = 0; first < head.queries; first += kLanes) {
    const Index count = smaller(kLanes, head.queries - first);
    const Leading queries(count);
    to_lanes<1>(grad.g + first * D, count, D, D, 0, g);
    to_lanes<1>(grad.out + first * D, count, D, D, 0, out);
    const Vec mass = queries.load(grad.mass + first);
    const Vec inverse = mass == 0 ? Vec{} : 1 / mass;
    for (Index d = 0; d < D; ++d) g[d] *= inverse;
    Vec delta{};
    for (Index d = 0; d < D; ++d) delta += g[d] * out[d];
    delta -= mass == 0 ? Vec{} : queries.load(grad.delta + first) / mass;
    queries.store(delta, grad.delta + first);
    from_lanes<1>(g, count, D, grad.g + first * D);
  }
}

void logs(Index count, float* x) {
  for (Index first = 0; first < count; first += kLanes) {
    const Leading lanes(smaller(kLanes, count - first));
    lanes.store(log2(lanes.load(x + first)), x + first);
  }
}

float dot(const float* a, const float* b, Index size) {
  float sum = 0;
  for (Index c = 0; c < size; ++c) sum = __builtin_fmaf(a[c], b[c], sum);
  return sum;
}

void forward(const Head& head, const Averages& result) {
  for_each_tile(head.queries, [&](auto width, Index first) {
    forward_tile<decltype(width)::value>(head, result, first);
  });
}

void backward(const Head& head, const Gradients& grad) {
  divide_by_mass(head, grad);
  Index first_query = 0;
  for_each_tile(head.keys, [&](auto width, Index first) {
    while (first_query < head.queries && head.reach[first_query] <= first) ++first_query;
    constexpr int W = decltype(width)::value;
    (head.space ? backward_tile<W, true> : backward_tile<W, false>)(head, grad, first, first_query);
  });
}

}  // namespace

const Tiles MTT_TILES{kLanes,  dot,      copy,          copy_transposed, logs,
                      forward, backward, layer_forward, layer_backward};

}  // namespace mtt

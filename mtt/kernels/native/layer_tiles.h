// The arithmetic of a linear layer on a block of rows, with the channels in the vector lanes.
// Like simd.h, it is part of tiles.cc.
#pragma once

#include "simd.h"

namespace mtt {
namespace {

MTT_INLINE Vec* vectors(float* data) { return reinterpret_cast<Vec*>(data); }
MTT_INLINE Index whole_vectors(Index floats) { return (floats + kLanes - 1) / kLanes; }

// In every lane, the mean of term(0), term(1), ... over the lanes of a row whose padding is zero.
template <class Term>
MTT_INLINE Vec row_mean(Index size, Term term) {
  Vec sum{};
  for (Index c = 0; c < whole_vectors(size); ++c) sum += term(c);
  return splat(total(sum)[0] / size);
}

MTT_INLINE bool is_norm(Before before) {
  return before == Before::kStandardise || before == Before::kRms;
}

// Gives each row the mean square 1, after centring it if asked, and keeps the factor that it was
// scaled by. A pass goes over all the rows, as each step on one row must wait for the last.
void normalise(const Layer& layer, Index rows, float* block, float* scales) {
  const Index last = whole_vectors(layer.in) - 1;
  const auto row = [&](Index i) { return vectors(block + i * layer.in_stride); };
  const Ints inside = lane_numbers() < int(layer.in - last * kLanes);
  for (Index i = 0; i < rows; ++i) {
    Vec* x = row(i);
    x[last] = inside ? x[last] : Vec{};  // the last row in this place may have left NaN there
    if (layer.before == Before::kRms) continue;
    const Vec mean = row_mean(layer.in, [&](Index c) { return x[c]; });
    for (Index c = 0; c < last; ++c) x[c] -= mean;
    x[last] = inside ? x[last] - mean : Vec{};
  }
  for (Index i = 0; i < rows; ++i) {
    const Vec* x = row(i);
    const float variance = row_mean(layer.in, [&](Index c) { return x[c] * x[c]; })[0];
    // A variance that has overflowed would turn every row into zeros. Infinity less itself is NaN.
    scales[i] = 1 / __builtin_sqrtf(variance + layer.epsilon) + (variance - variance);
  }
  for (Index i = 0; i < rows; ++i) {
    for (Index c = 0; c <= last; ++c) row(i)[c] *= scales[i];
  }
}

// jax.nn.gelu, as x sigmoid(u). Beyond 10 on either side, the sigmoid is 0 or 1 in float32.
MTT_INLINE Vec gelu(Vec x, Vec& slope) {
  constexpr float kLinear = 1.59576912f, kCubic = 0.044715f * kLinear;  // 2 sqrt(2 / pi)
  x = at_least(splat(-10), x);
  const Vec t = at_most(splat(10), x), square = t * t;
  const Vec sigmoid = 1 / (1 + exp2(t * (-kLog2e * kLinear - kLog2e * kCubic * square)));
  slope = sigmoid + t * sigmoid * (1 - sigmoid) * (kLinear + 3 * kCubic * square);
  return x * sigmoid;
}

// value * jax.nn.silu(gate). Beyond 80 on either side, the sigmoid is 0 or 1 in float32.
MTT_INLINE Vec gated(Vec value, Vec gate, Vec& value_slope, Vec& gate_slope) {
  gate = at_least(splat(-80), gate);
  const Vec t = at_most(splat(80), gate), sigmoid = 1 / (1 + exp2(-kLog2e * t));
  value_slope = gate * sigmoid;
  gate_slope = value * (sigmoid + t * sigmoid * (1 - sigmoid));
  return value * value_slope;
}

// Replaces each row by what the matrix takes. If asked, it keeps what the derivative needs.
template <bool kKeep>
void prepare(const Layer& layer, Index rows, float* x, float* kept) {
  if (layer.before == Before::kNothing) return;
  if (is_norm(layer.before)) return normalise(layer, rows, x, kept);
  const Index count = whole_vectors(layer.in), gates = layer.gates / kLanes;
  for (Index i = 0; i < rows; ++i) {
    Vec* h = vectors(x + i * layer.in_stride);
    Vec* slopes = kKeep ? vectors(kept + i * layer.in_stride) : nullptr;
    Vec slope, gate_slope;
    if (layer.before == Before::kGelu) {
      for (Index c = 0; c < count; ++c) {
        h[c] = gelu(h[c], slope);
        if (kKeep) slopes[c] = slope;
      }
    } else {
      for (Index c = 0; c < count; ++c) {
        h[c] = gated(h[c], h[gates + c], slope, gate_slope);
        if (kKeep) slopes[c] = slope, slopes[gates + c] = gate_slope;
      }
    }
  }
}

MTT_INLINE void prefetch(Upcoming*& upcoming, Index lines) {
  if (!upcoming->next) return;
  for (; lines > 0 && upcoming->next < upcoming->end; --lines) {
    __builtin_prefetch(upcoming->next, /*write=*/0, /*locality=*/2);
    upcoming->next += smaller(kMaxLanes, upcoming->end - upcoming->next);
  }
  if (upcoming->next == upcoming->end) ++upcoming;
}

// c = start + a b, where b and c have the same stride. A stride of 0 repeats one row of `start`.
void multiply(Index rows, Index steps, Index columns, Scalars a, const float* b, Index stride,
              const float* start, Index start_stride, float* c, Upcoming*& upcoming) {
  for_each_tile(columns, [&](auto width, Index first) {
    constexpr int W = decltype(width)::value;
    const Vec* from = reinterpret_cast<const Vec*>(start + first);
    Vec* to = vectors(c + first);
    const Index step = stride / kLanes, start_step = start_stride / kLanes;
    for (Index i0 = 0; i0 < rows; i0 += kRows<W>) {
      prefetch(upcoming, 1 + steps / 4);
      product<W>(
          smaller(kRows<W>, rows - i0), steps,
          {a.data + i0 * a.row_stride, a.row_stride, a.step_stride},
          {reinterpret_cast<const Vec*>(b + first), step}, [](Index, int) { return Vec{}; },
          [=](Index i, int j, Vec sum) {
            to[(i0 + i) * step + j] = from[(i0 + i) * start_step + j] + sum;
          });
    }
  });
}

void layer_forward(const Layer& layer, Index rows, float* x, float* y, Upcoming* upcoming) {
  prepare<false>(layer, rows, x, /*kept=*/y);
  multiply(rows, layer.in, layer.out, {x, layer.in_stride, 1}, layer.matrix, layer.out_stride,
           layer.bias, 0, y, upcoming);
}

void layer_backward(const Layer& layer, Index rows, float* x, const LayerGradients& grad,
                    Upcoming* upcoming) {
  const Index count = whole_vectors(layer.in);
  prepare<true>(layer, rows, x, grad.scratch);
  multiply(layer.in, rows, layer.out, {x, 1, layer.in_stride}, grad.g, layer.out_stride,
           grad.dmatrix, layer.out_stride, grad.dmatrix, upcoming);
  for (Index c = 0; c < whole_vectors(layer.out); ++c) {
    Vec sum{};
    for (Index i = 0; i < rows; ++i) sum += vectors(grad.g + i * layer.out_stride)[c];
    vectors(grad.dbias)[c] += sum;
  }
  multiply(rows, layer.out, layer.in, {grad.g, layer.out_stride, 1}, layer.matrix, layer.in_stride,
           layer.bias, 0, grad.dx, upcoming);

  for (Index i = 0; i < rows; ++i) {
    const Index row = i * layer.in_stride;
    Vec *dx = vectors(grad.dx + row), *h = vectors(x + row);
    if (is_norm(layer.before)) {
      const bool centred = layer.before == Before::kStandardise;
      const Vec shift = centred ? row_mean(layer.in, [&](Index c) { return dx[c]; }) : Vec{};
      const Vec stretch = row_mean(layer.in, [&](Index c) { return dx[c] * h[c]; });
      const float scale = grad.scratch[i];
      for (Index c = 0; c < count; ++c) dx[c] = scale * (dx[c] - shift - stretch * h[c]);
    } else if (layer.before != Before::kNothing) {
      const Vec* slopes = vectors(grad.scratch + row);
      const Index gates = layer.gates / kLanes;
      for (Index c = 0; gates && c < count; ++c) dx[gates + c] = dx[c] * slopes[gates + c];
      for (Index c = 0; c < count; ++c) dx[c] *= slopes[c];
    }
  }
}

}  // namespace
}  // namespace mtt

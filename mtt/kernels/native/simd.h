// Vector arithmetic for tiles.cc. All of it has internal linkage, and none of it uses the
// standard library, so the linker cannot hand one instruction set's code to another.
#pragma once

#include "tiles.h"

#define MTT_INLINE inline __attribute__((always_inline))
#define MTT_UNROLL _Pragma("GCC unroll 8")

namespace mtt {
namespace {

constexpr int kLanes = MTT_LANES;
constexpr int kVectors = MTT_VECTORS;
constexpr float kInfinity = __builtin_inff();

typedef float Vec __attribute__((vector_size(4 * kLanes), may_alias));
typedef std::int32_t Ints __attribute__((vector_size(4 * kLanes)));
typedef std::uint32_t Bits __attribute__((vector_size(4 * kLanes)));

MTT_INLINE Vec splat(float x) { return x - Vec{}; }
MTT_INLINE Index smaller(Index a, Index b) { return a < b ? a : b; }

// Each of these passes on a NaN in x. GCC does not find the x86 instructions by itself.
#if defined(__AVX512F__) && MTT_LANES == 16 && !defined(__clang__)
MTT_INLINE Vec at_least(Vec low, Vec x) { return __builtin_ia32_maxps512_mask(low, x, x, -1, 4); }
MTT_INLINE Vec at_most(Vec high, Vec x) { return __builtin_ia32_minps512_mask(high, x, x, -1, 4); }
#elif defined(__AVX__) && MTT_LANES == 8
MTT_INLINE Vec at_least(Vec low, Vec x) { return __builtin_ia32_maxps256(low, x); }
MTT_INLINE Vec at_most(Vec high, Vec x) { return __builtin_ia32_minps256(high, x); }
#else
MTT_INLINE Vec at_least(Vec low, Vec x) { return low > x ? low : x; }
MTT_INLINE Vec at_most(Vec high, Vec x) { return high < x ? high : x; }
#endif

// 2^x for x < 127, and exactly 0 below -126.5. The polynomial is the minimax fit of the relative
// error on [-1/2, 1/2], which is 9.2e-8.
MTT_INLINE Vec exp2(Vec x) {
  x = at_least(splat(-127), x);
  // Adding 1.5 * 2^23 rounds x to an integer and leaves it in the low bits, with the bias of 127.
  constexpr float kRound = 12582912.0f + 127;
  Vec rounded = x + kRound;
  Vec t = x - (rounded - kRound);
  Vec series = 0.00132647291f * t + 0.00967151264f;
  series = series * t + 0.0555073374f;
  series = series * t + 0.240222421f;
  series = series * t + 0.693146978f;
  series = series * t + 1.0f;
  return series * (Vec)((Bits)rounded << 23);
}

// A matrix of scalars: entry (row, step) is data[row * row_stride + step * step_stride].
struct Scalars {
  const float* data;
  Index row_stride, step_stride;
};

// A matrix of vectors: entry (step, column) is data[step * stride + column].
struct Vectors {
  const Vec* data;
  Index stride;
};

template <int Rows, int Columns, class Start, class Finish>
MTT_INLINE void product_in_registers(Index first, Index steps, Scalars a, Vectors b, Start start,
                                     Finish finish) {
  Vec sum[Rows][Columns];
  MTT_UNROLL for (int r = 0; r < Rows; ++r) {
    MTT_UNROLL for (int c = 0; c < Columns; ++c) sum[r][c] = start(first + r, c);
  }
  const float* scalars = a.data + first * a.row_stride;
  _Pragma("GCC unroll 2") for (Index step = 0; step < steps; ++step) {
    MTT_UNROLL for (int r = 0; r < Rows; ++r) {
      Vec scalar = splat(scalars[r * a.row_stride + step * a.step_stride]);
      MTT_UNROLL for (int c = 0; c < Columns; ++c) {
        sum[r][c] += scalar * b.data[step * b.stride + c];
      }
    }
  }
  MTT_UNROLL for (int r = 0; r < Rows; ++r) {
    MTT_UNROLL for (int c = 0; c < Columns; ++c) finish(first + r, c, sum[r][c]);
  }
}

// Calls finish(row, column, start(row, column) + the sum over steps of a * b).
template <int Columns, class Start, class Finish>
MTT_INLINE void product(Index rows, Index steps, Scalars a, Vectors b, Start start, Finish finish) {
  // Enough independent sums to hide the latency of a fused multiply-add.
  constexpr int kRows = Columns == 1 ? 8 : Columns == 2 ? 6 : 4;
  Index row = 0;
  for (; row + kRows <= rows; row += kRows) {
    product_in_registers<kRows, Columns>(row, steps, a, b, start, finish);
  }
  if constexpr (kRows > 4) {
    for (; row + 4 <= rows; row += 4) {
      product_in_registers<4, Columns>(row, steps, a, b, start, finish);
    }
  }
  for (; row < rows; ++row) product_in_registers<1, Columns>(row, steps, a, b, start, finish);
}

template <int N>
struct Width {
  static constexpr int value = N;
};

// Covers [first, count) with the widest tiles, then one narrower: body(Width<vectors>, start).
template <int W = kVectors, class Body>
MTT_INLINE void for_each_tile(Index count, Body body, Index first = 0) {
  for (; count - first > (W - 1) * kLanes; first += W * kLanes) body(Width<W>{}, first);
  if constexpr (W > 1) for_each_tile<W - 1>(count, body, first);
}

// Turns up to W * kLanes rows of `dim` floats into `dim` rows of W vectors, padded with `fill`.
template <int W>
MTT_INLINE void to_lanes(const float* rows, Index count, Index stride, Index dim, float fill,
                         Vec* vectors) {
  if (count < W * kLanes) {
    for (Index i = 0; i < dim * W; ++i) vectors[i] = splat(fill);
  }
  float* lanes = reinterpret_cast<float*>(vectors);
  for (Index i = 0; i < count; ++i) {
    for (Index c = 0; c < dim; ++c) lanes[c * W * kLanes + i] = rows[i * stride + c];
  }
}

template <int W>
MTT_INLINE void from_lanes(const Vec* vectors, Index count, Index dim, float* rows) {
  const float* lanes = reinterpret_cast<const float*>(vectors);
  for (Index i = 0; i < count; ++i) {
    for (Index c = 0; c < dim; ++c) rows[i * dim + c] = lanes[c * W * kLanes + i];
  }
}

}  // namespace
}  // namespace mtt

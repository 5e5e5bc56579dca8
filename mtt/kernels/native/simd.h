// Vector arithmetic for tiles.cc. All of it has internal linkage, and none of it uses the
// standard library, so the linker cannot hand one instruction set's code to another.
#pragma once

#include "tiles.h"

#define MTT_INLINE inline __attribute__((always_inline))
#define MTT_UNROLL _Pragma("GCC unroll 16")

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

MTT_INLINE Ints lane_numbers() {
  Ints numbers{};
  MTT_UNROLL for (int lane = 0; lane < kLanes; ++lane) numbers[lane] = lane;
  return numbers;
}

// The lanes of a and then of b, at constant places.
MTT_INLINE Vec shuffle(Vec a, Vec b, Ints places) {
#if defined(__clang__)
  Vec x{};
  MTT_UNROLL for (int lane = 0; lane < kLanes; ++lane) {
    x[lane] = (places[lane] < kLanes ? a : b)[places[lane] % kLanes];
  }
  return x;
#else
  return __builtin_shuffle(a, b, places);
#endif
}

// The sum of the lanes, in every lane.
MTT_INLINE Vec total(Vec x) {
  MTT_UNROLL for (int half = kLanes / 2; half > 0; half /= 2) {
    x += shuffle(x, x, lane_numbers() ^ half);
  }
  return x;
}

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

// log2(x) for a normal x > 0, and otherwise NaN. With x = m 2^e and m within a factor of sqrt(2)
// of 1, it is e + 2 atanh(s) / log(2) for s = (m - 1) / (m + 1), by that series.
MTT_INLINE Vec log2(Vec x) {
  constexpr std::uint32_t kRootOfHalf = 0x3f3504f3;
  const Ints e = (Ints)((Bits)x - kRootOfHalf) >> 23;
  const Vec m = (Vec)((Bits)x - ((Bits)e << 23));
  const Vec s = (m - 1) / (m + 1), square = s * s;
  Vec series = square * (1.0f / 9) + 1.0f / 7;
  series = series * square + 1.0f / 5;
  series = series * square + 1.0f / 3;
  const Vec log = __builtin_convertvector(e, Vec) + 2 * kLog2e * (s + s * square * series);
  return (x > 0) & (x < kInfinity) ? log : splat(__builtin_nanf(""));
}

// A matrix of scalars: entry (row, step) is data[row * row_stride + step * step_stride].
struct Scalars {
  const float* data;
  Index row_stride, step_stride;

  MTT_INLINE Vec operator()(Index row, Index step) const {
    return splat(data[row * row_stride + step * step_stride]);
  }
  MTT_INLINE Scalars from(Index row) const {
    return {data + row * row_stride, row_stride, step_stride};
  }
};

// A matrix of vectors: entry (step, column) is data[step * stride + column].
struct Vectors {
  const Vec* data;
  Index stride;
};

template <int Rows, int Columns, class Matrix, class Start, class Finish>
MTT_INLINE void product_in_registers(Index first, Index steps, Matrix a, Vectors b, Start start,
                                     Finish finish) {
  Vec sum[Rows][Columns];
  MTT_UNROLL for (int r = 0; r < Rows; ++r) {
    MTT_UNROLL for (int c = 0; c < Columns; ++c) sum[r][c] = start(first + r, c);
  }
  const Matrix rows = a.from(first);
  _Pragma("GCC unroll 2") for (Index step = 0; step < steps; ++step) {
    MTT_UNROLL for (int r = 0; r < Rows; ++r) {
      const Vec scalar = rows(r, step);
      MTT_UNROLL for (int c = 0; c < Columns; ++c) {
        sum[r][c] += scalar * b.data[step * b.stride + c];
      }
    }
  }
  MTT_UNROLL for (int r = 0; r < Rows; ++r) {
    MTT_UNROLL for (int c = 0; c < Columns; ++c) finish(first + r, c, sum[r][c]);
  }
}

// Enough independent sums to hide the latency of a fused multiply-add.
template <int Columns>
constexpr int kRows = Columns == 1 ? 8 : Columns == 2 ? 6 : 4;

// Calls finish(row, column, start(row, column) + the sum over steps of a * b).
template <int Columns, class Matrix = Scalars, class Start, class Finish>
MTT_INLINE void product(Index rows, Index steps, Matrix a, Vectors b, Start start, Finish finish) {
  Index row = 0;
  for (; row + kRows<Columns> <= rows; row += kRows<Columns>) {
    product_in_registers<kRows<Columns>, Columns>(row, steps, a, b, start, finish);
  }
  if constexpr (kRows<Columns> > 4) {
    for (; row + 4 <= rows; row += 4) {
      product_in_registers<4, Columns>(row, steps, a, b, start, finish);
    }
  }
  if (row + 2 <= rows) {
    product_in_registers<2, Columns>(row, steps, a, b, start, finish);
    row += 2;
  }
  if (row < rows) product_in_registers<1, Columns>(row, steps, a, b, start, finish);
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

}  // namespace
}  // namespace mtt

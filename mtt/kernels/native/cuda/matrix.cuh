// A small matrix in the registers of one warp, and its products on the tensor cores.
#pragma once

#include <hardware.cuh>

#include "call.h"

namespace mtt::cuda {

constexpr int kLanes = 32;  // the threads of a warp

MTT_DEVICE int lane() { return thread_index() % kLanes; }

// A tensor core deals the rows of a matrix out to eight quads, of four lanes each. So a lane holds
// every eighth row, and in each of these two neighbouring columns out of every eight.
MTT_DEVICE int row_of(int r) { return 8 * r + lane() / 4; }
MTT_DEVICE int column_of(int c) { return 8 * (c / 2) + 2 * (lane() % 4) + c % 2; }

// This lane's entries. Entry [r][c] is that of row_of(r) and column_of(c).
template <int kRows, int kColumns>
struct Matrix {
  float entries[kRows / 8][kColumns / 4] = {};

  MTT_DEVICE auto& operator[](int r) { return entries[r]; }
  MTT_DEVICE const auto& operator[](int r) const { return entries[r]; }

  template <class Body>
  MTT_DEVICE static void for_each(Body body) {
    MTT_UNROLL for (int r = 0; r < kRows / 8; ++r) {
      MTT_UNROLL for (int c = 0; c < kColumns / 4; ++c) body(r, c);
    }
  }

  MTT_DEVICE void operator+=(const Matrix& term) {
    for_each([&](int r, int c) { entries[r][c] += term[r][c]; });
  }
};

// Both combine the four lanes that share a row.
MTT_DEVICE float row_sum(float x) {
  x += from_partner(x, 1);
  return x + from_partner(x, 2);
}

MTT_DEVICE float row_max(float x) {
  x = fmaxf(x, from_partner(x, 1));
  return fmaxf(x, from_partner(x, 2));
}

// Numbers as a tensor core takes them. It reads 11 of the 24 significant bits of a float, so a
// precise factor is the sum of a high and a low part.
template <bool kPrecise, int kCount>
struct Factors {
  float high[kCount], low[kCount];

  MTT_DEVICE Factors(const float (&x)[kCount]) {
    MTT_UNROLL for (int i = 0; i < kCount; ++i) {
      if constexpr (kPrecise) {
        high[i] = __uint_as_float((__float_as_uint(x[i]) + 0x1000) & 0xffffe000);
        low[i] = x[i] - high[i];
      } else {
        // The bits that are cut off average this much. Rounding the bits would turn NaN into 0.
        high[i] = x[i] * 1.00035f;
      }
    }
  }
};

// Whether the product at hand is the transpose of one that the forward pass computes. Its terms
// are then added in the same order, so that both agree to the bit, however large a logit is.
enum class Order { kForward, kTransposed };

// a b, where b(i, column) gives this lane's two entries of rows 8 i to 8 i + 7 of b, in `column`.
template <bool kPrecise, int kColumns, Order kOrder, int kRows, int kInner, class Right>
MTT_DEVICE Matrix<kRows, kColumns> product(const Matrix<kRows, kInner>& a, Right b) {
  // The small terms have a sum of their own, as each step rounds a sum towards zero.
  float large[kRows / 16][kColumns / 8][4] = {}, small[kRows / 16][kColumns / 8][4] = {};
  MTT_UNROLL for (int i = 0; i < kInner / 8; ++i) {
    MTT_UNROLL for (int c = 0; c < kColumns / 8; ++c) {
      const float2 pair = b(i, 8 * c + lane() / 4);
      const Factors<kPrecise, 2> right({pair.x, pair.y});
      MTT_UNROLL for (int r = 0; r < kRows / 16; ++r) {
        const auto &upper = a[2 * r], &lower = a[2 * r + 1];
        const Factors<kPrecise, 4> left(
            {upper[2 * i], lower[2 * i], upper[2 * i + 1], lower[2 * i + 1]});
        multiply_add(large[r][c], left.high, right.high);
        if constexpr (kPrecise && kOrder == Order::kForward) {
          multiply_add(small[r][c], left.high, right.low);
          multiply_add(small[r][c], left.low, right.high);
        } else if constexpr (kPrecise) {
          multiply_add(small[r][c], left.low, right.high);
          multiply_add(small[r][c], left.high, right.low);
        }
      }
    }
  }
  Matrix<kRows, kColumns> result;
  result.for_each([&](int r, int c) {
    const int entry = 2 * (r % 2) + c % 2;
    result[r][c] = large[r / 2][c / 2][entry];
    if constexpr (kPrecise) result[r][c] += small[r / 2][c / 2][entry];
  });
  return result;
}

}  // namespace mtt::cuda

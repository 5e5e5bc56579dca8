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

// The entry for this lane's c-th column, of numbers that are aligned to 8 bytes.
MTT_DEVICE float of_column(const float* numbers, int c) {
  const float2 pair = *reinterpret_cast<const float2*>(numbers + column_of(c - c % 2));
  return c % 2 ? pair.y : pair.x;
}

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

// The row_sum of x[i % kCount], in the i-th lane of each quad. It takes fewer exchanges than all.
template <int kCount>
MTT_DEVICE float dealt_row_sums(const float (&x)[kCount]) {
  const auto deal = [](float first, float second, int bit) {
    const bool keeps_second = lane() & bit;
    return (keeps_second ? second : first) + from_partner(keeps_second ? first : second, bit);
  };
  const float front = deal(x[0], x[1], 1);
  if constexpr (kCount == 2) {
    return front + from_partner(front, 2);
  } else {
    return deal(front, deal(x[2], x[3], 1), 2);
  }
}

// A tensor core reads 11 of the 24 significant bits of a float. So a precise product splits each
// factor into a high and a low part.
template <int kCount>
struct Split {
  float high[kCount], low[kCount];

  MTT_DEVICE Split(const float (&x)[kCount]) {
    MTT_UNROLL for (int i = 0; i < kCount; ++i) {
      high[i] = __uint_as_float((__float_as_uint(x[i]) + 0x1000) & 0xffffe000);
      low[i] = x[i] - high[i];
    }
  }
};

// Whether the product at hand is the transpose of one that the forward pass computes. Its terms
// are then added in the same order, so that both agree to the bit, however large a logit is.
enum class Order { kForward, kTransposed };

// start + a b. Here start(r, c) gives an entry, and b(i, column) gives this lane's two entries of
// rows 8 i to 8 i + 7 of b, in `column`.
template <bool kPrecise, int kColumns, Order kOrder, int kRows, int kInner, class Right,
          class Start>
MTT_DEVICE Matrix<kRows, kColumns> product(const Matrix<kRows, kInner>& a, Right b, Start start) {
  float sums[kRows / 16][kColumns / 8][4] = {};
  const auto entry = [&](int r, int c) -> float& {
    return sums[r / 2][c / 2][2 * (r % 2) + c % 2];
  };
  const auto for_each_block = [&](auto multiply) {
    MTT_UNROLL for (int i = 0; i < kInner / 8; ++i) {
      MTT_UNROLL for (int c = 0; c < kColumns / 8; ++c) {
        const float2 pair = b(i, 8 * c + lane() / 4);
        const float right[] = {pair.x, pair.y};
        MTT_UNROLL for (int r = 0; r < kRows / 16; ++r) {
          const auto &upper = a[2 * r], &lower = a[2 * r + 1];
          const float left[] = {upper[2 * i], lower[2 * i], upper[2 * i + 1], lower[2 * i + 1]};
          multiply(sums[r][c], left, right);
        }
      }
    }
  };

  Matrix<kRows, kColumns> result;
  if constexpr (kPrecise) {
    // The small terms come first and the start last, as each step rounds the sum towards zero.
    for_each_block([](auto& sum, Split<4> left, Split<2> right) {
      if (kOrder == Order::kForward) multiply_add(sum, left.high, right.low);
      multiply_add(sum, left.low, right.high);
      if (kOrder == Order::kTransposed) multiply_add(sum, left.high, right.low);
    });
    for_each_block([](auto& sum, Split<4> left, Split<2> right) {
      multiply_add(sum, left.high, right.high);
    });
    result.for_each([&](int r, int c) { result[r][c] = entry(r, c) + start(r, c); });
  } else {
    result.for_each([&](int r, int c) { entry(r, c) = start(r, c); });
    for_each_block([](auto& sum, auto& left, auto& right) { multiply_add(sum, left, right); });
    result.for_each([&](int r, int c) { result[r][c] = entry(r, c); });
  }
  return result;
}

}  // namespace mtt::cuda

// The squared distances between places. Like simd.h, it is part of tiles.cc.
#pragma once

#include "simd.h"

namespace mtt {
namespace {

// Adds the terms of kCount coordinates to |x - y|^2, for the places x of some rows and y of those
// in the lanes. The first terms start the sum.
template <int W, int kCount, bool kFirst>
MTT_INLINE void add_squares(Index rows, Scalars x, const Vec* y, Vec* distances) {
  Vec places[kCount * W];  // in registers, although the distances might alias them
  MTT_UNROLL for (int i = 0; i < kCount * W; ++i) places[i] = y[i];
  for (Index row = 0; row < rows; ++row) {
    Vec sum[W];
    MTT_UNROLL for (int c = 0; c < W; ++c) sum[c] = kFirst ? Vec{} : distances[row * W + c];
    MTT_UNROLL for (int d = 0; d < kCount; ++d) {
      MTT_UNROLL for (int c = 0; c < W; ++c) {
        const Vec difference = x(row, d) - places[d * W + c];
        sum[c] += difference * difference;
      }
    }
    MTT_UNROLL for (int c = 0; c < W; ++c) distances[row * W + c] = sum[c];
  }
}

// Takes the differences directly, as |x|^2 - 2 <x, y> + |y|^2 cancels badly on a wide measure.
template <int W>
MTT_INLINE void squared_distances(Index rows, Index space, Scalars x, const Vec* y,
                                  Vec* distances) {
  const Index first = (space - 1) % 3 + 1;
  if (first == 1) add_squares<W, 1, true>(rows, x, y, distances);
  if (first == 2) add_squares<W, 2, true>(rows, x, y, distances);
  if (first == 3) add_squares<W, 3, true>(rows, x, y, distances);
  for (Index d = first; d < space; d += 3) {
    add_squares<W, 3, false>(rows, {x.data + d, x.row_stride, 1}, y + d * W, distances);
  }
}

}  // namespace
}  // namespace mtt

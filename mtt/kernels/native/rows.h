// Moves rows of floats: between arrays, and into and out of the vector lanes. With few keys or few
// queries, this is most of the work. Like simd.h, it is part of tiles.cc.
#pragma once

#if defined(__x86_64__)
#include <immintrin.h>
#endif

#include "simd.h"

namespace mtt {
namespace {

// The first `count` lanes of a vector. No memory beyond them is touched, and the rest load as 0.
#if defined(__AVX512F__) && MTT_LANES == 16
struct Leading {
  __mmask16 mask;
  MTT_INLINE explicit Leading(Index count) : mask((1u << count) - 1) {}
  MTT_INLINE Vec load(const float* from) const { return _mm512_maskz_loadu_ps(mask, from); }
  MTT_INLINE void store(Vec x, float* to) const { _mm512_mask_storeu_ps(to, mask, x); }
};
#elif defined(__AVX2__) && MTT_LANES == 8
struct Leading {
  __m256i mask;
  MTT_INLINE explicit Leading(Index count) : mask((__m256i)(lane_numbers() < int(count))) {}
  MTT_INLINE Vec load(const float* from) const { return _mm256_maskload_ps(from, mask); }
  MTT_INLINE void store(Vec x, float* to) const { _mm256_maskstore_ps(to, mask, x); }
};
#else
struct Leading {
  Index count;
  MTT_INLINE explicit Leading(Index count) : count(count) {}
  MTT_INLINE Vec load(const float* from) const {
    Vec x{};
    for (Index i = 0; i < count; ++i) x[i] = from[i];
    return x;
  }
  MTT_INLINE void store(Vec x, float* to) const {
    for (Index i = 0; i < count; ++i) to[i] = x[i];
  }
};
#endif

typedef float Unaligned __attribute__((vector_size(4 * kLanes), aligned(4), may_alias));

MTT_INLINE Vec load(const float* from) { return *reinterpret_cast<const Unaligned*>(from); }
MTT_INLINE void store(Vec x, float* to) { *reinterpret_cast<Unaligned*>(to) = x; }

void copy(Index rows, Index width, Source source, Target target, float factor) {
  const Index whole = width / kLanes * kLanes;
  const Leading rest(width - whole);
  for (Index i = 0; i < rows; ++i) {
    const float* from = source.data + (source.order ? source.order[i] : i) * source.stride;
    float* to = target.data + (target.order ? target.order[i] : i) * target.stride;
    for (Index c = 0; c < whole; c += kLanes) store(factor * load(from + c), to + c);
    if (whole < width) rest.store(factor * rest.load(from + whole), to + whole);
  }
}

// Interleaving the two halves of a square, once for each binary digit of its side, transposes it.
MTT_INLINE void transpose(Vec (&square)[kLanes]) {
  const Ints low = lane_numbers() / 2 + lane_numbers() % 2 * kLanes, high = low + kLanes / 2;
  MTT_UNROLL for (int digit = 1; digit < kLanes; digit *= 2) {
    Vec next[kLanes];
    MTT_UNROLL for (int i = 0; i < kLanes / 2; ++i) {
      next[2 * i] = shuffle(square[i], square[i + kLanes / 2], low);
      next[2 * i + 1] = shuffle(square[i], square[i + kLanes / 2], high);
    }
    MTT_UNROLL for (int i = 0; i < kLanes; ++i) square[i] = next[i];
  }
}

// to[j][i] = from[i][j], for a matrix of so many rows and columns.
void copy_transposed(Index rows, Index columns, const float* from, Index from_stride, float* to,
                     Index to_stride) {
  for (Index i0 = 0; i0 < rows; i0 += kLanes) {
    for (Index j0 = 0; j0 < columns; j0 += kLanes) {
      const Index height = smaller(kLanes, rows - i0), width = smaller(kLanes, columns - j0);
      const Leading in(width), out(height);
      Vec square[kLanes];
      MTT_UNROLL for (int i = 0; i < kLanes; ++i) {
        square[i] = i < height ? in.load(from + (i0 + i) * from_stride + j0) : Vec{};
      }
      transpose(square);
      MTT_UNROLL for (int j = 0; j < kLanes; ++j) {
        if (j >= width) continue;
        float* row = to + (j0 + j) * to_stride + i0;
        height == kLanes ? store(square[j], row) : out.store(square[j], row);
      }
    }
  }
}

// Turns up to W * kLanes rows of `dim` floats into `dim` rows of W vectors, padded with `fill`.
template <int W>
MTT_INLINE void to_lanes(const float* rows, Index count, Index stride, Index dim, float fill,
                         Vec* vectors) {
  if (count < W * kLanes) {
    for (Index i = 0; i < dim * W; ++i) vectors[i] = splat(fill);
  }
  float* lanes = reinterpret_cast<float*>(vectors);
  if (stride == 1) return copy(1, count, {rows, 0}, {lanes, 0}, 1);
  copy_transposed(count, dim, rows, stride, lanes, W * kLanes);
}

template <int W>
MTT_INLINE void from_lanes(const Vec* vectors, Index count, Index dim, float* rows) {
  const float* lanes = reinterpret_cast<const float*>(vectors);
  if (dim == 1) return copy(1, count, {lanes, 0}, {rows, 0}, 1);
  copy_transposed(dim, count, lanes, W * kLanes, rows, dim);
}

}  // namespace
}  // namespace mtt

// The queries' gradient, for keys whose channels would leave much of a register empty. A register
// then holds four channels of a group of keys. Like simd.h, it is part of tiles.cc.
#pragma once

#if defined(__x86_64__)
#include <immintrin.h>
#endif

#include "simd.h"

namespace mtt {
namespace {

constexpr int kGroup = kLanes / kQuad;  // keys

// Like Scalars, but an entry is kGroup consecutive floats, repeated to fill a register.
struct Groups {
  const float* data;
  Index row_stride;

  MTT_INLINE Vec operator()(Index row, Index step) const {
    const float* group = data + row * row_stride + step * kGroup;
#if defined(__AVX512F__) && MTT_LANES == 16
    return _mm512_maskz_broadcast_f32x4(-1, _mm_load_ps(group));
#elif defined(__AVX2__) && MTT_LANES == 8
    return (Vec)_mm256_broadcast_sd(reinterpret_cast<const double*>(group));
#else
    Vec x;
    MTT_UNROLL for (int lane = 0; lane < kLanes; ++lane) x[lane] = group[lane % kGroup];
    return x;
#endif
  }
  MTT_INLINE Groups from(Index row) const { return {data + row * row_stride, row_stride}; }
};

// Adds the sum of each group of lanes to one float of a quad.
MTT_INLINE void add_groups(Vec x, float* quad) {
  typedef float Quad __attribute__((vector_size(4 * kQuad), may_alias));
  MTT_UNROLL for (int half = kGroup / 2; half > 0; half /= 2) {
    x += shuffle(x, x, lane_numbers() ^ half);
  }
  x = shuffle(x, x, lane_numbers() * kGroup % kLanes);
  *reinterpret_cast<Quad*>(quad) += Quad{x[0], x[1], x[2], x[3]};
}

// A tile of keys, laid out by group, then by channel, then by the key within its group.
template <int W>
class ShortKeys {
 public:
  // k has the keys in the lanes.
  ShortKeys(const Vec* k, Index stride) : quads_(stride / kQuad) {
    const float* from = reinterpret_cast<const float*>(k);
    float* to = reinterpret_cast<float*>(groups_);
    for (Index key = 0; key < W * kLanes; key += kGroup) {
      for (Index channel = 0; channel < stride; ++channel, to += kGroup) {
        __builtin_memcpy(to, from + channel * W * kLanes + key, kGroup * sizeof(float));
      }
    }
  }

  // dq += ds k.
  void add_to_dq(const Vec* ds, Index rows, float* dq) const {
    if (quads_ == 1) add<1>(ds, rows, dq);
    if (quads_ == 2) add<2>(ds, rows, dq);
    if (quads_ == 3) add<3>(ds, rows, dq);
  }

 private:
  template <int kQuads>
  MTT_INLINE void add(const Vec* ds, Index rows, float* dq) const {
    product<kQuads>(
        rows, kSteps, Groups{reinterpret_cast<const float*>(ds), W * kLanes}, {groups_, kQuads},
        [](Index, int) { return Vec{}; },
        [&](Index i, int c, Vec total) { add_groups(total, dq + (i * kQuads + c) * kQuad); });
  }

  static constexpr Index kSteps = W * kLanes / kGroup;
  Index quads_;
  Vec groups_[kSteps * (kMaxLanes / kQuad - 1)];
};

}  // namespace
}  // namespace mtt

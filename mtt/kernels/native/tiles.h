// The boundary between the portable code and the code that is built per instruction set.
#pragma once

#include <cstdint>

namespace mtt {

using Index = std::int64_t;

// The widest register and the widest tile of any instruction set, in floats.
constexpr Index kMaxLanes = 16;
constexpr Index kMaxTile = 64;

// One head, packed into contiguous rows. The logit of query i and key j, in base 2, is
// bias[j] + <q[i], k[j]>. Both sides are sorted by time.
struct Head {
  Index queries, keys, key_dim, value_dim;
  Index key_stride;    // key_dim, padded with zeros to whole registers
  const float* q;      // (queries, key_dim)
  const float* k;      // (keys, key_stride)
  const float* v;      // (keys, value_dim)
  const float* bias;   // (keys)
  const Index* reach;  // (queries): query i sees the keys before reach[i]
  float* scratch;      // aligned, 2 * (key_dim + value_dim) * kMaxTile floats
};

struct Averages {
  float* out;   // (queries, value_dim)
  float* peak;  // (queries): the largest logit
  float* mass;  // (queries): the sum of 2^(logit - peak)
};

// With e = 2^(logit - peak), the unnormalised attention is p = e * share[j], and its cotangent
// is dp = <g[i], v[j]> - delta[i]. The share is kept out of the exponent for the sake of dw,
// which is not zero where the share is.
struct Gradients {
  const float* g;      // (queries, value_dim): the output's cotangent over the mass
  const float* delta;  // (queries): dot(g, out)
  const float* peak;   // (queries)
  const float* share;  // (keys)
  float* dq;           // (queries, key_stride): gains the sum over j of p dp k
  float* dk;           // (keys, key_dim): the sum over i of p dp q
  float* dv;           // (keys, value_dim): the sum over i of p g
  float* dw;           // (keys): the sum over i of e dp
};

struct Tiles {
  Index lanes;
  float (*dot)(const float*, const float*, Index);  // rounded as the tiles round
  void (*forward)(const Head&, const Averages&);
  void (*backward)(const Head&, const Gradients&);
};

extern const Tiles avx512, avx2, neon;

}  // namespace mtt

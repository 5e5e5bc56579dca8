// The boundary between the portable code and the code that is built per instruction set.
#pragma once

#include <cstdint>

namespace mtt {

using Index = std::int64_t;

constexpr float kLog2e = 1.44269504f, kRootOfLog2e = 1.20112241f;

// The widest register and the widest tile of any instruction set, in floats.
constexpr Index kMaxLanes = 16;
constexpr Index kMaxTile = 64;

constexpr Index kQuad = 4;  // a key that is shorter than kMaxLanes is padded to whole quads

// Rows in memory. With an `order`, row i is the one at order[i].
struct Source {
  const float* data;
  Index stride;
  const Index* order = nullptr;
};

struct Target {
  float* data;
  Index stride;
  const Index* order = nullptr;
};

// One head, packed into contiguous rows. The logit of query i and key j, in base 2, is
// bias[j] - |x[i] - y[j]|^2 + <q[i], k[j]>, where the places x and y are the first `space` entries
// of the rows of q and k, and the inner product is over the rest. Both sides are sorted by time.
struct Head {
  Index queries, keys, key_dim, value_dim, space;
  Index key_stride;    // key_dim and, after places, a 1, padded with zeros to quads or registers
  const float* q;      // (queries, key_dim)
  const float* k;      // (keys, key_stride)
  const float* v;      // (keys, value_dim)
  const float* bias;   // (keys)
  const Index* reach;  // (queries): query i sees the keys before reach[i]
  float* scratch;      // aligned, 2 * (key_stride + value_dim) * kMaxTile floats
};

// In a geometric head, the values end with the keys' places y, and each query has a sink: one more
// logit, with no value, which is the 1 of Z + 1. The share is the keys' part of the whole mass, and
// a row of `out` is share * (the average of v, that of y - x, 1).
struct Averages {
  float* out;          // (queries, value_dim), with one more column in a geometric head
  float* peak;         // (queries): the largest logit
  float* mass;         // (queries): the sum of 2^(logit - peak)
  const float* sinks;  // (queries), or null unless the head is geometric
};

// With e = 2^(logit - peak), the unnormalised attention is p = e * factor[j], and its cotangent
// is dp = <g[i], v[j]> - delta[i]. The factor is kept out of the exponent for the sake of dw,
// which is not zero where the factor is.
struct Gradients {
  float* g;             // (queries, value_dim): the output's cotangent, then that over the mass
  float* delta;         // (queries): the log-mass's cotangent, then dot(g, out) - that / mass
  const float* out;     // (queries, value_dim)
  const float* mass;    // (queries)
  const float* peak;    // (queries)
  const float* factor;  // (keys)
  float* dq;            // (queries, key_stride): gains the sum over j of p dp k
  float* dk;            // (keys, key_dim): the sum over i of p dp q
  float* dv;            // (keys, value_dim): the sum over i of p g
  float* dw;            // (keys): the sum over i of e dp
  float* stretch;       // (keys): the sum over i of p dp |x - y|^2, if there are places
};

enum class Before { kNothing, kStandardise, kRms, kGelu, kGate };

// Memory that is needed next. The products ask for it bit by bit, so that it arrives meanwhile.
struct Upcoming {
  const float *next, *end;
};

// y = before(x) matrix + bias. Every row is aligned, and padded with zeros to its stride.
struct Layer {
  Index in, out, in_stride, out_stride;
  Index gates;  // with kGate, where they start in a row of x or dx
  Before before;
  float epsilon;
  const float* matrix;  // (in, out_stride), and going backward its transpose, (out, in_stride)
  const float* bias;    // (out_stride), and going backward zeros, (in_stride)
};

struct LayerGradients {
  float* g;        // (rows, out_stride): the cotangent of y
  float* dx;       // (rows, in_stride)
  float* dmatrix;  // (in, out_stride): gains this block's term
  float* dbias;    // (out_stride): likewise
  float* scratch;  // (rows, in_stride)
};

struct Tiles {
  Index lanes;
  float (*dot)(const float*, const float*, Index);
  void (*copy)(Index rows, Index width, Source, Target, float factor);
  void (*copy_transposed)(Index rows, Index columns, const float* from, Index from_stride,
                          float* to, Index to_stride);
  void (*logs)(Index count, float* x);  // replaces each x by log2(x)
  void (*forward)(const Head&, const Averages&);
  void (*backward)(const Head&, const Gradients&);
  // Both overwrite x. The list of what is upcoming ends with a null entry.
  void (*layer_forward)(const Layer&, Index rows, float* x, float* y, Upcoming*);
  void (*layer_backward)(const Layer&, Index rows, float* x, const LayerGradients&, Upcoming*);
};

extern const Tiles avx512, avx2, neon;

}  // namespace mtt

// The boundary between the entry points, which know XLA, and the kernels, which know CUDA.
#pragma once

#include "../batch.h"

namespace mtt::cuda {

constexpr int kPlace = 8;  // the coordinates that a place takes up in a row

// Attention with the logits scale <q, k> - |x - y|^2 + log_w. If there are places x and y, they
// begin the last kPlace coordinates of q and k, which take no part in the inner product.
struct Call {
  Batch batch;
  int m, n, heads, key_dim, value_dim;
  int space;  // the coordinates of a place, at most 3
  float scale;
  bool precise;  // whether products keep the digits of float32, or are rounded to TF32
  Batched<const float> q, k, v, log_w;
  Batched<const std::int32_t> query_times, key_times;  // null unless causal
};

// For each query and head: the average, the largest logit, and the sum of e = exp(logit - peak).
struct Forward : Call {
  Batched<float> out, peak, mass;
};

// The gradient of the sum over i and j of e dp, where dp = <g[i], v[j]> + g_mass[i].
struct Backward : Call {
  Batched<const float> peak, g, g_mass;
  Batched<const float> log_size;  // takes the place of log_w in the sums for the keys
  Batched<float> dq;              // the sum over j of e dp k
  Batched<float> dk, dv, dw;      // the sums over i of e dp q, of e g, and of e dp
};

// Each queues its work on the stream, and returns null or the message of an error.
const char* launch(const Forward&, void* stream);
const char* launch(const Backward&, void* stream);

// Null if the driver can run the kernels, and otherwise its message.
const char* problem();

}  // namespace mtt::cuda

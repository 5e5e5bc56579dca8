// The boundary between the entry points, which know XLA, and the kernels, which know CUDA.
#pragma once

#include "../batch.h"

namespace mtt::cuda {

// Attention with the logits <q, k> - |x - y|^2 + log_w. In a row of q or k, any place x or y comes
// last, padded to a multiple of 4 entries, and takes no part in the inner product.
struct Call {
  Batch batch;
  int m, n, heads, key_dim, value_dim;
  int space;     // the coordinates of a place
  bool precise;  // whether products keep the digits of float32. If not, q, k, v and g are in TF32.
  Batched<const float> q, k, v, log_w;
  Batched<const std::int32_t> query_times, key_times;  // null unless causal
};

// For each query and head: the average, a peak near the largest logit, and the sum of
// e = exp(logit - peak).
struct Forward : Call {
  Batched<float> out, peak, mass;
};

// The gradient of the sum over i and j of e dp, where dp = <g[i], v[j]> + g_mass[i].
struct Backward : Call {
  Batched<const float> peak, g, g_mass;
  Batched<const float> log_size;  // takes the place of log_w for dk, dv and dw
  Batched<float> dq, dk, dv;
  Batched<float> dw;  // in log_size, for each head
};

// Each queues its work on the stream, and returns null or the message of an error.
const char* launch(const Forward&, void* stream);
const char* launch(const Backward&, void* stream);

// Null if the driver can run the kernels, and otherwise its message.
const char* problem();

}  // namespace mtt::cuda

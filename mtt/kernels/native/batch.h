// Where an example lies in the arrays of a call, on the CPU and on a GPU alike.
#pragma once

#include <cstdint>

#if defined(__CUDACC__)
#define MTT_ANYWHERE __host__ __device__
#else
#define MTT_ANYWHERE
#endif

namespace mtt {

using Index = std::int64_t;

// An array of shape (*batch, ...). It is broadcast along some axes of the batch, so that vmap
// copies nothing.
template <class T>
struct Batched {
  T* data = nullptr;
  Index size = 0;          // the entries of one example
  unsigned broadcast = 0;  // bit i stands for Batch::lengths[i]
};

// The axes of a batch, without those of length 1. It counts in 32 bits, which a GPU divides faster.
struct Batch {
  static constexpr int kMostAxes = 31;

  int axes = 0;
  unsigned lengths[kMostAxes] = {};  // the last axis first
  Index examples = 1;

  // The number of an example among those of an array that is broadcast along some axes.
  MTT_ANYWHERE unsigned own_index(unsigned example, unsigned broadcast) const {
    unsigned index = 0, stride = 1;
    for (int axis = 0; axis < axes; example /= lengths[axis++]) {
      if (broadcast >> axis & 1) continue;
      index += example % lengths[axis] * stride;
      stride *= lengths[axis];
    }
    return index;
  }
};

}  // namespace mtt

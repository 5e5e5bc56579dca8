// Reads and checks the shapes of a call of attention, for the CPU's entry points and CUDA's alike.
#pragma once

#include <algorithm>
#include <climits>
#include <initializer_list>
#include <optional>
#include <string>

#include "batch.h"
#include "buffers.h"

namespace mtt {

// What every entry point of attention takes. There are times only if it is causal.
struct Arguments {
  Array q, k, v, weights;
  std::optional<Times> query_times, key_times;
};

// The sizes of one call. Every array has the same number of batch axes.
struct Layout {
  Shape batch_shape;
  Batch batch;
  Index m, n, heads, key_dim, value_dim;

  Batched<const float> input(const Array& array) const { return batched<const float>(array); }
  Batched<const std::int32_t> input(const Times& times) const {
    return batched<const std::int32_t>(times);
  }
  Batched<float> output(Result& result) const { return batched<float>(*result); }

  // Whether an array broadcasts to the batch, and each of its examples has this shape.
  template <class Buffer>
  bool fits(const Buffer& array, std::initializer_list<Index> example) const {
    const Shape shape = array.dimensions();
    if (shape.size() != batch_shape.size() + example.size()) return false;
    for (size_t axis = 0; axis < batch_shape.size(); ++axis) {
      if (shape[axis] != 1 && shape[axis] != batch_shape[axis]) return false;
    }
    return std::equal(example.begin(), example.end(), shape.begin() + batch_shape.size());
  }

 private:
  template <class T, class Buffer>
  Batched<T> batched(const Buffer& array) const {
    const Shape shape = array.dimensions();
    Batched<T> found{array.typed_data(), 1, 0};
    for (size_t axis = batch_shape.size(); axis < shape.size(); ++axis) found.size *= shape[axis];
    for (int axis = batch_shape.size() - 1, bit = 0; axis >= 0; --axis) {
      if (batch_shape[axis] != 1) found.broadcast |= unsigned(shape[axis] == 1) << bit++;
    }
    return found;
  }
};

inline ffi::Error refusal(const std::string& cause) {
  return ffi::Error::InvalidArgument("mtt's fused kernel could not start: " + cause +
                                     ". Use kernel=mtt.kernels.Tiled().");
}

// Returns pass(the layout) if the arrays agree. The batch is that of a result, which has a row for
// each query and head.
template <class Pass>
ffi::Error with_layout(const Arguments& in, Result& per_query, const Pass& pass) {
  const Shape result = per_query->dimensions(), v = in.v.dimensions(), k = in.k.dimensions();
  if (result.size() < 3 || k.size() != result.size() || v.size() != result.size()) {
    return refusal("its arrays have different numbers of axes");
  }
  const size_t atoms = result.size() - 3;
  const Index m = result[atoms], n = k[atoms], heads = result[atoms + 1];
  Layout at{{result.begin(), atoms}, {}, m, n, heads, k.back(), v.back()};

  for (int axis = atoms - 1; axis >= 0; --axis) {
    if (result[axis] == 1) continue;
    if (at.batch.axes == Batch::kMostAxes) return refusal("the batch has too many axes");
    at.batch.lengths[at.batch.axes++] = result[axis];
    at.batch.examples *= result[axis];
  }
  if (at.batch.examples > INT_MAX) return refusal("the batch has 2^31 examples or more");

  const bool rows_agree = at.fits(in.q, {m, heads, at.key_dim}) &&
                          at.fits(in.k, {n, heads, at.key_dim}) &&
                          at.fits(in.v, {n, heads, at.value_dim});
  if (!rows_agree) return refusal("the shapes of the queries, the keys and the values disagree");
  if (!at.fits(in.weights, {n})) return refusal("there is not one weight for each key");
  if (in.query_times) {
    const bool times_agree =
        in.key_times && at.fits(*in.query_times, {m}) && at.fits(*in.key_times, {n});
    if (!times_agree) return refusal("there is not one time for each query and key");
  }
  return pass(at);
}

}  // namespace mtt

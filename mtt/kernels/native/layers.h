// A linear layer, with the norm or the activation in front of it, a block of rows at a time.
//
// What lies between the two stays in the cache, and the backward pass computes it again. XLA would
// store it, and writing to fresh memory costs more than the arithmetic.
#pragma once

#include <vector>

#include "floats.h"
#include "team.h"

namespace mtt {

constexpr Index kLayerRows = 48;

// Consecutive columns of the layer's output, as an array of their own.
template <class T>
struct Columns {
  T* data;
  Index width;
};

// Whole registers, and an odd number of cache lines, so that rows do not evict each other.
inline Index padded(Index size) { return ((size + kMaxLanes - 1) / kMaxLanes | 1) * kMaxLanes; }

struct LayerInputs {
  Index rows, in, out;
  Before before;
  float epsilon;
  const float *x, *matrix;

  // With kGate, a row of x has two halves: `in` values, and then their gates.
  Index halves() const { return before == Before::kGate ? 2 : 1; }
  Index width() const { return halves() * in; }

  // These two describe a padded copy of a row.
  Index gates() const { return before == Before::kGate ? (in + kMaxLanes - 1) & -kMaxLanes : 0; }
  Index stride() const { return padded(gates() + in); }

  Layer layer(const float* matrix, const float* bias) const {
    return {in, out, stride(), padded(out), gates(), before, epsilon, matrix, bias};
  }
};

// The block of rows from `first` on, as far as the array goes.
inline Upcoming block_of(const float* array, Index width, Index first, Index rows) {
  return {array + std::min(first, rows) * width, array + std::min(first + kLayerRows, rows) * width};
}

// Calls body(first row, rows, x) on this part's blocks, where x is a padded copy of their input.
template <class Body>
void for_each_block(const Tiles& tiles, const LayerInputs& in, Index part, Index parts, Body body) {
  const Index stride = in.stride(), end = in.rows * (part + 1) / parts;
  const Floats x = Floats::zeros(kLayerRows * stride);
  for (Index first = in.rows * part / parts; first < end; first += kLayerRows) {
    const Index rows = std::min(kLayerRows, end - first);
    for (Index half = 0; half < in.halves(); ++half) {
      const float* from = in.x + first * in.width() + half * in.in;
      tiles.copy(rows, in.in, {from, in.width()}, {x + half * in.gates(), stride}, 1);
    }
    body(first, rows, +x);
  }
}

template <class Run>
void forward_layer(const Tiles& tiles, const LayerInputs& in, const float* bias,
                   const Team<Run>& team, const std::vector<Columns<float>>& outputs) {
  const Index stride = padded(in.out);
  const Floats matrix = Floats::zeros(in.in * stride), start = Floats::zeros(stride);
  tiles.copy(in.in, in.out, {in.matrix, in.out}, {matrix, stride}, 1);
  std::copy_n(bias, in.out, +start);
  const Layer layer = in.layer(matrix, start);

  team.run([&](Index part) {
    const Floats y(kLayerRows * stride);
    std::vector<Upcoming> upcoming;
    for_each_block(tiles, in, part, team.parts, [&](Index first, Index rows, float* x) {
      upcoming.clear();
      for (const auto& [data, width] : outputs) {
        upcoming.push_back(block_of(data, width, first, in.rows));
      }
      upcoming.insert(upcoming.end(), {block_of(in.x, in.width(), first + rows, in.rows), {}});
      tiles.layer_forward(layer, rows, x, y, upcoming.data());
      const float* from = y;
      for (const auto& [data, width] : outputs) {
        tiles.copy(rows, width, {from, stride}, {data + first * width, width}, 1);
        from += width;
      }
    });
  });
}

template <class Run>
void backward_layer(const Tiles& tiles, const LayerInputs& in,
                    const std::vector<Columns<const float>>& cotangents, const Team<Run>& team,
                    float* dx, float* dmatrix, float* dbias) {
  const Index in_stride = in.stride(), stride = padded(in.out), size = (in.in + 1) * stride;
  const Floats transpose = Floats::zeros(in.out * in_stride), zero = Floats::zeros(in_stride);
  tiles.copy_transposed(in.in, in.out, in.matrix, in.out, transpose, in_stride);
  const Layer layer = in.layer(transpose, zero);

  // Each part has a term of dmatrix, with dbias as one more row.
  const Floats terms = Floats::zeros(team.parts * size);
  team.run([&](Index part) {
    const Floats g = Floats::zeros(kLayerRows * stride);
    const Floats pulled(kLayerRows * in_stride), scratch(kLayerRows * in_stride);
    float* term = terms + part * size;
    std::vector<Upcoming> upcoming;
    for_each_block(tiles, in, part, team.parts, [&](Index first, Index rows, float* x) {
      upcoming = {block_of(dx, in.width(), first, in.rows),
                  block_of(in.x, in.width(), first + rows, in.rows)};
      float* to = g;
      for (const auto& [data, width] : cotangents) {
        tiles.copy(rows, width, {data + first * width, width}, {to, stride}, 1);
        to += width;
        upcoming.push_back(block_of(data, width, first + rows, in.rows));
      }
      upcoming.push_back({});
      tiles.layer_backward(layer, rows, x, {g, pulled, term, term + in.in * stride, scratch},
                           upcoming.data());
      for (Index half = 0; half < in.halves(); ++half) {
        to = dx + first * in.width() + half * in.in;
        tiles.copy(rows, in.in, {pulled + half * in.gates(), in_stride}, {to, in.width()}, 1);
      }
    });
  });
  for (Index part = 1; part < team.parts; ++part) {
    for (Index i = 0; i < size; ++i) terms[i] += terms[part * size + i];
  }
  tiles.copy(in.in, in.out, {terms, stride}, {dmatrix, in.out}, 1);
  std::copy_n(terms + in.in * stride, in.out, dbias);
}

}  // namespace mtt

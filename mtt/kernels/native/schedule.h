// Finds the heads in XLA's arrays, and shares them out among its threads.
#pragma once

#include <numeric>

#include "entry.h"
#include "layout.h"
#include "series.h"
#include "slices.h"

namespace mtt {

// A call on the CPU, whose heads are numbered through all its examples.
struct Schedule : Layout {
  template <class T>
  T* example(const Batched<T>& array, Index index) const {
    return array.data + batch.own_index(index, array.broadcast) * array.size;
  }

  template <class Buffer>
  auto* example(const Buffer& array, Index index) const {
    return example(input(array), index);
  }

  // A head's rows, in an array of shape (*batch, atoms, heads, dim).
  Rows<const float> rows(const Array& array, Index head) const {
    return rows(input(array), array.dimensions().back(), head);
  }

  Rows<float> rows(Result& result, Index head) const {
    return rows(output(result), result->dimensions().back(), head);
  }

  template <class T>
  Rows<T> rows(const Batched<T>& array, Index dim, Index head) const {
    return {example(array, head / heads) + head % heads * dim, heads * dim};
  }

  Index threads(ffi::ThreadPool& pool) const {
    const double pairs = double(batch.examples) * heads * m * n;
    return threads_for(pool, pairs * (key_dim + value_dim + 8));
  }

  // Into how many parts to cut the `rows` of `whole` heads, so that threads have equal shares.
  static Index parts(Index threads, Index whole, Index rows) {
    if (whole >= 4 * threads) return 1;
    return std::clamp<Index>(rows / kStripe, 1, threads / std::gcd(threads, whole));
  }

  // Calls body(item) for each. The heads of an example share cache lines, so if there are enough
  // examples, one thread takes them all.
  template <class Body>
  void share_out(ffi::ThreadPool& pool, Index items, const Body& body) const {
    if (items == 0) return;
    const Index run = items >= 4 * threads(pool) * heads ? heads : 1;
    parallel_for(pool, threads(pool), (items + run - 1) / run, [&](Index index) {
      for (Index item = index * run; item < std::min(items, (index + 1) * run); ++item) body(item);
    });
  }

  // Calls body(its heads, a team) for each example, where head_at(number) describes a head.
  template <class HeadAt, class Body>
  void in_slices(ffi::ThreadPool& pool, const HeadAt& head_at, const Body& body) const {
    const Index examples = batch.examples;
    if (heads == 0 || examples == 0) return;
    const Index busy = threads(pool), slices = std::max(m, n) / kSlice;
    const Index parts = std::clamp<Index>(4 * busy / examples, 1, slices);
    parallel_for(pool, busy, examples, [&](Index example) {
      std::vector<decltype(head_at(0))> own;
      for (Index head = 0; head < heads; ++head) own.push_back(head_at(example * heads + head));
      body(own, team(pool, busy, parts));
    });
  }
};

// The heads that the series leaves to the tiles. try_series(head, team) says whether it took one.
template <class Try>
std::vector<Index> heads_left(ffi::ThreadPool& pool, const Schedule& at, Index panels,
                              const Try& try_series) {
  std::vector<Index> heads(at.batch.examples * at.heads);
  std::iota(heads.begin(), heads.end(), 0);
  if (panels == 0) return heads;
  // The series does so little for each key that a part needs many more of them.
  const Index threads = at.threads(pool), parts = at.parts(threads, heads.size(), at.n / 16);
  parallel_for(pool, threads, heads.size(), [&](Index head) {
    if (try_series(head, team(pool, parts, parts))) heads[head] = -1;
  });
  heads.erase(std::remove(heads.begin(), heads.end(), -1), heads.end());
  return heads;
}

// Runs the forward pass of every head, where head_at(number) is a ForwardHead.
template <class HeadAt>
void forward_heads(ffi::ThreadPool& pool, const Tiles& tiles, const Schedule& at, Index panels,
                   const HeadAt& head_at) {
  if (panels == 0 && lopsided(at.m, at.n)) {
    return at.in_slices(pool, head_at, [&](const auto& heads, const auto& team) {
      forward_in_slices(tiles, heads, team);
    });
  }
  const auto heads = heads_left(pool, at, panels, [&](Index number, const auto& team) {
    const ForwardHead head = head_at(number);
    return forward_series(tiles, head.in, panels, team, head.to);
  });
  const Index parts = at.parts(at.threads(pool), heads.size(), at.m);
  at.share_out(pool, heads.size() * parts, [&](Index item) {
    const ForwardHead head = head_at(heads[item / parts]);
    forward_head(tiles, head.in, {item % parts, parts}, head.to);
  });
}

inline void add_rows(Index rows, Index width, Rows<float> term, Rows<float> total) {
  for (Index i = 0; i < rows; ++i) {
    for (Index c = 0; c < width; ++c) total[i][c] += term[i][c];
  }
}

// Runs the backward pass of every head, where head_at(number) is a BackwardHead.
template <class HeadAt>
void backward_heads(ffi::ThreadPool& pool, const Tiles& tiles, const Schedule& at, Index panels,
                    bool wants_dw, const HeadAt& head_at) {
  if (panels == 0 && lopsided(at.m, at.n)) {
    return at.in_slices(pool, head_at, [&](const auto& heads, const auto& team) {
      backward_in_slices(tiles, heads, wants_dw, team);
    });
  }
  const auto heads = heads_left(pool, at, panels, [&](Index number, const auto& team) {
    const BackwardHead head = head_at(number);
    return backward_series(tiles, head.in, panels, team, head.from, wants_dw, head.to);
  });
  if (heads.empty()) return;
  const Inputs sizes = head_at(0).in;
  const Index count = heads.size(), parts = at.parts(at.threads(pool), count, at.n);
  const Index space = sizes.places.space, width = space + sizes.key_dim;

  // Each part of a head has a term of (dx, dq). They are added in a fixed order, so results repeat.
  const Floats terms(count * (parts - 1) * at.m * width);
  const auto term = [&](Index index, Index part) {
    return Rows<float>{terms + (index * (parts - 1) + part - 1) * at.m * width, width};
  };
  std::vector<double> dlog_gammas(count * parts);
  at.share_out(pool, count * parts, [&](Index item) {
    const Index part = item % parts;
    BackwardHead head = head_at(heads[item / parts]);
    if (part > 0) {
      head.to.dx = term(item / parts, part);
      head.to.dq = head.to.dx.columns_from(space);
    }
    dlog_gammas[item] = backward_head(tiles, head.in, head.from, {part, parts}, wants_dw, head.to);
  });
  for (Index index = 0; index < count; ++index) {
    const BackwardHead head = head_at(heads[index]);
    double dlog_gamma = dlog_gammas[index * parts];
    for (Index part = 1; part < parts; ++part) {
      add_rows(at.m, space, term(index, part), head.to.dx);
      add_rows(at.m, sizes.key_dim, term(index, part).columns_from(space), head.to.dq);
      dlog_gamma += dlog_gammas[index * parts + part];
    }
    if (head.dlog_gamma) *head.dlog_gamma = dlog_gamma;
  }
}

}  // namespace mtt

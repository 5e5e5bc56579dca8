// Heads with few queries and many keys, or the reverse, as when inducing atoms meet a large measure.
//
// The long side is cut into slices that stay in the cache, and each slice is an attention problem
// of its own. The threads share the slices. What they find for the short side is summed in double.
#pragma once

#include "heads.h"
#include "team.h"

namespace mtt {

constexpr Index kFew = 256, kSlice = 4 * kStripe;

inline bool lopsided(Index m, Index n) {
  return std::min(m, n) <= kFew && std::max(m, n) > 2 * kSlice;
}

inline Inputs with_queries_from(Inputs in, Index first) {
  in.m = std::min(kSlice, in.m - first);
  in.q = in.q.from(first);
  in.places.x = in.places.x.from(first);
  if (in.places.log_totals) in.places.log_totals += first;
  if (in.query_times) in.query_times += first;
  return in;
}

inline Inputs with_keys_from(Inputs in, Index first) {
  in.n = std::min(kSlice, in.n - first);
  in.k = in.k.from(first);
  in.v = in.v.from(first);
  in.weights += first;
  in.places.y = in.places.y.from(first);
  if (first > 0) in.places.log_totals = nullptr;
  if (in.key_times) in.key_times += first;
  return in;
}

// One query's average over the keys so far. Its mass is relative to 2^peak.
struct Running {
  double peak = -FLT_MAX, mass = 0;
  std::vector<double> average;

  template <class T>
  void add(double other_peak, double other_mass, const T* other) {
    const double top = std::max(peak, other_peak);
    const double ours = mass * std::exp2(peak - top);
    const double theirs = other_mass * std::exp2(other_peak - top);
    peak = top;
    mass = ours + theirs;
    if (mass == 0) return;
    const double kept = ours / mass, gained = theirs / mass;
    for (size_t d = 0; d < average.size(); ++d) average[d] = kept * average[d] + gained * other[d];
  }
};

// Rows to which each slice adds a term.
class Sums {
 public:
  Sums(Index rows, Index width) : width_(width), term_(rows * width), sums_(rows * width) {}
  Rows<float> term() { return {term_.data(), width_}; }
  void add_term() { add(term_); }
  void add(const Sums& other) { add(other.sums_); }
  void write(Rows<float> to) const {
    for (size_t i = 0; i < sums_.size(); ++i) to[i / width_][i % width_] = sums_[i];
  }

 private:
  template <class T>
  void add(const std::vector<T>& more) {
    for (size_t i = 0; i < sums_.size(); ++i) sums_[i] += more[i];
  }

  Index width_;
  std::vector<float> term_;
  std::vector<double> sums_;
};

struct ForwardHead {
  Inputs in;
  ForwardOutputs to;
};

struct BackwardHead {
  Inputs in;
  Residuals from;
  BackwardOutputs to;
  float* dlog_gamma = nullptr;  // null unless the head is geometric
};

// The heads are those of one example. A slice goes through all of them, as they share cache lines.
template <class Run>
void forward_in_slices(const Tiles& tiles, const std::vector<ForwardHead>& heads,
                       const Team<Run>& team) {
  const Index m = heads[0].in.m, n = heads[0].in.n, D = heads[0].in.out_dim();
  if (m > n) {
    return team.for_each(m, kSlice, [&](Index, Index first) {
      for (const auto& [in, to] : heads) {
        forward_head(tiles, with_queries_from(in, first), {},
                     {to.out.from(first), to.peak.from(first), to.mass.from(first)});
      }
    });
  }

  const Index rows = heads.size() * m;
  std::vector<Running> found(team.parts * rows, {-FLT_MAX, 0, std::vector<double>(D)});
  team.for_each(n, kSlice, [&](Index part, Index first) {
    const Floats out(m * D), peak(m), mass(m);
    Running* query = found.data() + part * rows;
    for (const ForwardHead& head : heads) {
      forward_head(tiles, with_keys_from(head.in, first), {}, {{out, D}, {peak, 1}, {mass, 1}});
      for (Index i = 0; i < m; ++i) (query++)->add(peak[i], mass[i], out + i * D);
    }
  });
  for (Index row = 0; row < rows; ++row) {
    Running& all = found[row];
    for (Index part = 1; part < team.parts; ++part) {
      const Running& more = found[part * rows + row];
      all.add(more.peak, more.mass, more.average.data());
    }
    const ForwardOutputs& to = heads[row / m].to;
    std::copy(all.average.begin(), all.average.end(), to.out[row % m]);
    *to.peak[row % m] = all.peak;
    *to.mass[row % m] = all.mass;
  }
}

template <class Run>
void backward_in_slices(const Tiles& tiles, const std::vector<BackwardHead>& heads, bool wants_dw,
                        const Team<Run>& team) {
  const Inputs& sizes = heads[0].in;
  const bool few_keys = sizes.m > sizes.n;
  const Index m = few_keys ? 0 : sizes.m, n = few_keys ? sizes.n : 0, count = heads.size();
  struct ShortSide {
    Sums dq, dk, dv, dw, dx, dy, dlog_gamma;
  };
  const Index K = sizes.key_dim, D = sizes.value_dim, space = sizes.places.space;
  const ShortSide zero{{m, K}, {n, K}, {n, D}, {n, 1}, {m, space}, {n, space}, {1, 1}};
  std::vector<ShortSide> found(team.parts * count, zero);

  team.for_each(std::max(sizes.m, sizes.n), kSlice, [&](Index part, Index first) {
    for (Index head = 0; head < count; ++head) {
      const Inputs& in = heads[head].in;
      const Residuals& from = heads[head].from;
      const BackwardOutputs& to = heads[head].to;
      auto& [dq, dk, dv, dw, dx, dy, dlog_gamma] = found[part * count + head];
      if (few_keys) {
        const Residuals rows{from.out.from(first), from.peak.from(first), from.mass.from(first),
                             from.cotangent.from(first), from.log_cotangent.from(first)};
        *dlog_gamma.term()[0] = backward_head(
            tiles, with_queries_from(in, first), rows, {}, wants_dw,
            {to.dq.from(first), dk.term(), dv.term(), dw.term(), to.dx.from(first), dy.term()});
      } else {
        *dlog_gamma.term()[0] = backward_head(
            tiles, with_keys_from(in, first), from, {}, wants_dw,
            {dq.term(), to.dk.from(first), to.dv.from(first), to.dw.from(first), dx.term(),
             to.dy.from(first)});
      }
      for (Sums* sums : {&dq, &dk, &dv, &dw, &dx, &dy, &dlog_gamma}) sums->add_term();
    }
  });
  for (Index head = 0; head < count; ++head) {
    const auto write = [&](Sums ShortSide::*which, Rows<float> to) {
      Sums& all = found[head].*which;
      for (Index part = 1; part < team.parts; ++part) all.add(found[part * count + head].*which);
      all.write(to);
    };
    write(&ShortSide::dq, heads[head].to.dq);
    write(&ShortSide::dk, heads[head].to.dk);
    write(&ShortSide::dv, heads[head].to.dv);
    write(&ShortSide::dw, heads[head].to.dw);
    write(&ShortSide::dx, heads[head].to.dx);
    write(&ShortSide::dy, heads[head].to.dy);
    if (heads[head].dlog_gamma) write(&ShortSide::dlog_gamma, {heads[head].dlog_gamma, 1});
  }
}

}  // namespace mtt

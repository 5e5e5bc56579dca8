// One head with scalar keys, in linear time. mtt/kernels/_series.py has the mathematics.
//
// The moments are attention from the panels' centres to features of the keys. So the tiles compute
// them, a chunk of keys at a time, and the features never leave the cache. Sums over chunks and
// over queries are in double, as there may be millions of terms.
#pragma once

#include <array>
#include <optional>

#include "heads.h"
#include "team.h"

namespace mtt {

constexpr Index kTerms = 12, kReach = 8;  // see _TERMS and _REACH in _series.py
constexpr Index kChunk = 4 * kStripe;

using Doubles = std::vector<double>;

// x^r / r! for each r.
template <class T>
std::array<T, kTerms> taylor_terms(T x) {
  std::array<T, kTerms> terms{1};
  for (Index r = 1; r < kTerms; ++r) terms[r] = terms[r - 1] * (x * (T(1) / T(r)));
  return terms;
}

// The span of a head's keys, and the panels that its queries occupy.
class Panels {
 public:
  // Nothing, if the queries need more than `most` panels or lie too far out.
  static std::optional<Panels> cover(const Inputs& in, Index most) {
    float low = INFINITY, high = -INFINITY, farthest = 0;
    for (Index j = 0; j < in.n; ++j) {
      const float k = *in.k[j];
      if (std::isfinite(k)) low = std::min(low, k), high = std::max(high, k);
    }
    for (Index i = 0; i < in.m; ++i) {
      if (std::isfinite(*in.q[i])) farthest = std::max(farthest, std::fabs(*in.q[i]));
    }
    if (low > high) low = high = 0;
    const double radius = std::max((double(high) - low) / 2, 0.5 / std::max(farthest, 1.0f));
    if (farthest * radius / 2 > kReach * most + 0.5) return std::nullopt;

    Panels panels(low, high, radius, Index(farthest * radius / 2) + 1);
    for (Index i = 0; i < in.m; ++i) panels.slots_[panels.cell(*in.q[i])] = 1;
    for (Index cell = 0; cell < Index(panels.slots_.size()); ++cell) {
      if (!panels.slots_[cell]) continue;
      panels.slots_[cell] = panels.count();
      const float centre = (cell - panels.reach_) * 2 / radius;
      panels.centres.push_back(centre);
      for (float side : {std::max(centre, 0.0f), std::min(centre, 0.0f)}) {
        panels.queries.push_back(std::sqrt(2.0f) * side);
      }
    }
    if (panels.count() > most) return std::nullopt;
    return panels;
  }

  Index count() const { return centres.size(); }
  Index of(float q) const { return slots_[cell(q)]; }
  double delta(float q) const { return (double(q) - centres[of(q)]) * radius; }
  float z(float k) const { return (k - middle_) * inverse_; }
  double middle() const { return middle_; }

  // The part of a query's logits that is the same for all keys, and that the moments leave out.
  double common_logit(float q) const {
    const double centre = centres[of(q)];
    return centre * (centre > 0 ? high : low) + (q - centre) * middle_;
  }

  const float low, high;
  const double radius;
  std::vector<float> centres;
  std::vector<float> queries;  // (count, 2): each centre, against keys measured from either end

 private:
  Panels(float low, float high, double radius, Index reach)
      : low(low), high(high), radius(radius), middle_((double(low) + high) / 2),
        inverse_(1 / radius), reach_(reach), slots_(2 * reach + 1) {}

  Index cell(float q) const { return std::isfinite(q) ? q * radius / 2 + reach_ + 0.5 : reach_; }

  const double middle_, inverse_;
  const Index reach_;
  std::vector<std::int32_t> slots_;
};

// Some consecutive keys, with the features (v, 1) z^r / r! as their values.
struct Chunk {
  const Index first, n, D, F;
  Floats keys, powers, features;
  const Inputs inputs;

  Chunk(const Inputs& in, const Panels& panels, Index first)
      : first(first), n(std::min(kChunk, in.n - first)), D(in.value_dim), F((D + 1) * kTerms),
        keys(2 * n), powers(n * kTerms), features(n * F),
        inputs{panels.count(), n, 2, F, {panels.queries.data(), 2}, {keys, 2}, {features, F},
               in.weights + first, nullptr, nullptr} {
    for (Index j = 0; j < n; ++j) {
      const bool absent = left_out(in, first + j);
      const float k = absent ? panels.low : *in.k[first + j];
      keys[2 * j] = k - panels.high;
      keys[2 * j + 1] = k - panels.low;
      const auto terms = taylor_terms(panels.z(k));
      std::copy(terms.begin(), terms.end(), powers + j * kTerms);
      for (Index d = 0; d <= D; ++d) {
        const float value = absent ? 0 : d < D ? in.v[first + j][d] : 1;
        copy_scaled(terms.data(), kTerms, value, features + j * F + d * kTerms);
      }
    }
  }

  static bool left_out(const Inputs& in, Index j) { return in.dead(j) && std::isnan(*in.k[j]); }
};

// For each panel, the sums of w 2^(logit - peak) times the features, and times 1.
struct Moments {
  Index F;
  Doubles sums, peak, mass;

  Moments(Index panels, Index F) : F(F), sums(panels * F), peak(panels, -FLT_MAX), mass(panels) {}

  template <class T>
  void add(Index panel, const T* more, double scale, double their_peak, double their_mass) {
    const double top = std::max(peak[panel], their_peak);
    const double ours = std::exp2(peak[panel] - top), theirs = std::exp2(their_peak - top);
    for (Index f = 0; f < F; ++f) {
      sums[panel * F + f] = ours * sums[panel * F + f] + theirs * scale * more[f];
    }
    mass[panel] = ours * mass[panel] + theirs * their_mass;
    peak[panel] = top;
  }
};

template <class Run>
Moments moments_of(const Tiles& tiles, const Inputs& in, const Panels& panels,
                   const Team<Run>& team) {
  const Index P = panels.count(), F = (in.value_dim + 1) * kTerms;
  std::vector<Moments> shares(team.parts, Moments(P, F));
  team.for_each(in.n, kChunk, [&](Index part, Index first) {
    const Chunk chunk(in, panels, first);
    Floats out(P * F), peak(P), mass(P);
    forward_head(tiles, chunk.inputs, Part{}, {{out, F}, {peak, 1}, {mass, 1}});
    for (Index p = 0; p < P; ++p) shares[part].add(p, out + p * F, mass[p], peak[p], mass[p]);
  });
  for (Index part = 1; part < team.parts; ++part) {
    const Moments& share = shares[part];
    for (Index p = 0; p < P; ++p) {
      shares[0].add(p, &share.sums[p * F], 1, share.peak[p], share.mass[p]);
    }
  }
  return std::move(shares[0]);
}

// The sum of moments[r] delta^r, and its derivative in delta.
struct Series {
  double value = 0, slope = 0;

  Series(const double* moments, double delta) {
    for (Index r = kTerms - 1; r >= 0; --r) {
      slope = slope * delta + value;
      value = value * delta + moments[r];
    }
  }
};

// Returns false, and writes nothing, if the head is beyond the range that `most` sets.
template <class Run>
bool forward_series(const Tiles& tiles, const Inputs& in, Index most, const Team<Run>& team,
                    ForwardOutputs to) {
  const auto panels = Panels::cover(in, most);
  if (!panels) return false;
  const Moments moments = moments_of(tiles, in, *panels, team);
  team.for_each(in.m, 1, [&](Index, Index i) {
    const double delta = panels->delta(*in.q[i]);
    const Index panel = panels->of(*in.q[i]);
    const double* own = &moments.sums[panel * moments.F];
    const double mass = Series(own + in.value_dim * kTerms, delta).value;
    for (Index d = 0; d < in.value_dim; ++d) {
      to.out[i][d] = mass == 0 ? 0 : Series(own + d * kTerms, delta).value / mass;
    }
    // These serve the log-mass alone: the backward pass finds the moments again.
    *to.peak[i] = moments.peak[panel] + kLog2e * panels->common_logit(*in.q[i]);
    *to.mass[i] = mass;
  });
  return true;
}

// Writes dq, and returns the cotangent of the moments over their masses.
template <class Run>
std::vector<float> pull_to_moments(const Inputs& in, const Panels& panels, const Moments& moments,
                                   const Residuals& from, const Team<Run>& team, Rows<float> dq) {
  const Rows<const float> cotangent = from.cotangent;
  const Index D = in.value_dim, F = moments.F;
  std::vector<Doubles> shares(team.parts, Doubles(moments.sums.size()));
  team.for_each(in.m, 1, [&](Index part, Index i) {
    const Index panel = panels.of(*in.q[i]);
    const double delta = panels.delta(*in.q[i]);
    std::array<double, kTerms> powers{1};
    for (Index r = 1; r < kTerms; ++r) powers[r] = powers[r - 1] * delta;
    double slope = 0;
    const auto pull = [&](Index d, const Series& series, double g) {
      for (Index r = 0; r < kTerms; ++r) shares[part][panel * F + d * kTerms + r] += g * powers[r];
      slope += g * series.slope;
    };
    const Series mass(&moments.sums[panel * F + D * kTerms], delta);
    const double inverse = mass.value == 0 ? 0 : 1 / mass.value;
    const double on_log = mass.value == 0 ? 0 : from.log_cotangent_at(i);
    double pull_on_mass = on_log * inverse;
    for (Index d = 0; d < D; ++d) {
      const Series numerator(&moments.sums[panel * F + d * kTerms], delta);
      pull(d, numerator, cotangent[i][d] * inverse);
      pull_on_mass -= cotangent[i][d] * inverse * numerator.value * inverse;
    }
    pull(D, mass, pull_on_mass);
    *dq[i] = slope * panels.radius + on_log * panels.middle();
  });
  std::vector<float> total(moments.sums.size());
  for (Index i = 0; i < Index(total.size()); ++i) {
    double sum = 0;
    for (const Doubles& share : shares) sum += share[i];
    total[i] = sum * moments.mass[i / F];
  }
  return total;
}

// Makes the same choice as `forward_series`.
template <class Run>
bool backward_series(const Tiles& tiles, const Inputs& in, Index most, const Team<Run>& team,
                     const Residuals& from, bool wants_dw, BackwardOutputs to) {
  const auto panels = Panels::cover(in, most);
  if (!panels) return false;
  const Moments moments = moments_of(tiles, in, *panels, team);
  const auto g = pull_to_moments(in, *panels, moments, from, team, to.dq);

  // The cotangent is that of the sums, which no mass has divided, so no average enters.
  const Index P = panels->count(), D = in.value_dim, F = moments.F;
  const std::vector<float> zero(F), peak(moments.peak.begin(), moments.peak.end()),
      mass(moments.mass.begin(), moments.mass.end());
  const Residuals residuals{{zero.data(), 0}, {peak.data(), 1}, {mass.data(), 1}, {g.data(), F}};

  team.for_each(in.n, kChunk, [&](Index, Index first) {
    const Chunk chunk(in, *panels, first);
    Floats unused(2 * P), d_keys(2 * chunk.n), d_features(chunk.n * F);
    backward_head(tiles, chunk.inputs, residuals, Part{}, wants_dw,
                  {{unused, 2}, {d_keys, 2}, {d_features, F}, {to.dw[first], to.dw.stride}});
    for (Index j = 0; j < chunk.n; ++j) {
      const float *powers = chunk.powers + j * kTerms, *features = chunk.features + j * F;
      float dz = 0;
      for (Index d = 0; d <= D; ++d) {
        const float* pulls = d_features + j * F + d * kTerms;
        if (d < D) to.dv[first + j][d] = tiles.dot(pulls, powers, kTerms);
        // The derivative of each term is the one before it.
        dz += tiles.dot(pulls + 1, features + d * kTerms, kTerms - 1);
      }
      *to.dk[first + j] = d_keys[2 * j] + d_keys[2 * j + 1] + dz / panels->radius;
    }
  });
  return true;
}

}  // namespace mtt

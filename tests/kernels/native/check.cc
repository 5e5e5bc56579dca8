// Compares one build of the tiles with plain loops in double, on ragged sizes. It needs no XLA,
// so it runs under sanitizers and under an emulator. Each array is allocated at its exact size.

#include <cstdio>
#include <random>

#include "layers.h"
#include "series.h"
#include "slices.h"

using mtt::Index;
using Array = std::vector<float>;

std::mt19937 generator(0);

Array normal(Index size) {
  Array array(size);
  for (float& x : array) x = std::normal_distribution<float>()(generator);
  return array;
}

std::vector<std::int32_t> times(Index size) {
  std::vector<std::int32_t> array(size);
  for (auto& t : array) t = generator() % 50;
  return array;
}

// The largest error over the largest entry, or over 1. A NaN counts as infinite.
double error(const Array& actual, const std::vector<double>& expected) {
  double worst = 0, scale = 1;
  for (size_t i = 0; i < actual.size(); ++i) {
    worst = std::isnan(actual[i]) ? INFINITY : std::max(worst, std::fabs(actual[i] - expected[i]));
    scale = std::max(scale, std::fabs(expected[i]));
  }
  return worst / scale;
}

auto in_turn(Index parts) {
  return mtt::Team{parts, [=](const auto& body) {
    for (Index part = 0; part < parts; ++part) body(part);
  }};
}

// The first `space` of the K coordinates of q and k are places.
double check(Index m, Index n, Index K, Index D, bool causal, Index parts, bool wants_dw,
             Index panels = 0) {
  const Index space = generator() % K;
  const bool geometric = space > 0 && generator() % 2, uses_log = !geometric && m % 2;
  const Index E = geometric ? D + space + 1 : D;  // the width of the output
  const Array q = normal(m * K), k = normal(n * K), v = normal(n * D), g = normal(m * E);
  const Array log_totals = normal(m), g_log = uses_log ? normal(m) : Array(m);
  Array w = normal(n);
  for (float& x : w) x = x < -0.5 ? 0 : std::exp(x);
  const auto query_times = times(m), key_times = times(n);
  const double root = std::sqrt(K - space);
  const float scale = 1 / std::sqrt(1.0 + space);
  const auto rest = [=](auto* rows) { return rows ? rows + space : rows; };
  const mtt::Inputs in{
      m, n, K - space, D, {rest(q.data()), K}, {rest(k.data()), K}, {v.data(), D}, w.data(),
      causal ? query_times.data() : nullptr, causal ? key_times.data() : nullptr,
      {space, {q.data(), K}, {k.data(), K}, scale, geometric, log_totals.data()}};

  Array out(m * E, NAN), peak(m), mass(m), dq(m * K), dk(n * K, NAN), dv(n * D, NAN), dw(n, NAN);
  Array dlog_gamma{0};
  const mtt::ForwardOutputs outputs{{out.data(), E}, {peak.data(), 1}, {mass.data(), 1}};
  mtt::Residuals residuals{{out.data(), E}, {peak.data(), 1}, {mass.data(), 1}, {g.data(), E}};
  if (uses_log) residuals.log_cotangent = {g_log.data(), 1};
  const auto gradients = [&](Array& dq) {
    return mtt::BackwardOutputs{{rest(dq.data()), K}, {rest(dk.data()), K}, {dv.data(), D},
                                {dw.data(), 1},       {dq.data(), K},       {dk.data(), K}};
  };
  const auto team = in_turn(parts);
  if (panels) {
    if (!forward_series(mtt::MTT_TILES, in, panels, team, outputs)) return INFINITY;
    backward_series(mtt::MTT_TILES, in, panels, team, residuals, wants_dw, gradients(dq));
  } else if (mtt::lopsided(m, n)) {
    const mtt::BackwardHead head{in, residuals, gradients(dq), dlog_gamma.data()};
    forward_in_slices(mtt::MTT_TILES, {{in, outputs}}, team);
    backward_in_slices(mtt::MTT_TILES, {head}, wants_dw, team);
  } else {
    team.run([&](Index part) { forward_head(mtt::MTT_TILES, in, {part, parts}, outputs); });
    team.run([&](Index part) {
      Array term(m * K, NAN);
      dlog_gamma[0] +=
          backward_head(mtt::MTT_TILES, in, residuals, {part, parts}, wants_dw, gradients(term));
      for (Index i = 0; i < m * K; ++i) dq[i] += term[i];
    });
  }

  std::vector<double> Out(m * E), Dq(m * K), Dk(n * K), Dv(n * D), Dw(n), e(n), Log(m);
  Array log(m);
  double Gamma = 0, squares = 0;  // its terms can cancel, so their norm is the scale of its error
  for (Index i = 0; i < m; ++i) {
    const auto offset = [&](Index j, Index c) {
      return scale * (double(k[j * K + c]) - q[i * K + c]);
    };
    const auto value = [&](Index j, Index c) {
      return c < D ? v[j * D + c] : c < D + space ? offset(j, c - D) : 1;
    };
    double total = geometric ? std::exp(log_totals[i]) : 0;
    for (Index j = 0; j < n; ++j) {
      double logit = 0;
      for (Index c = 0; c < K; ++c) {
        logit += c < space ? -offset(j, c) * offset(j, c) : q[i * K + c] / root * k[j * K + c];
      }
      e[j] = causal && key_times[j] > query_times[i] ? 0 : std::exp(logit);
      total += w[j] * e[j];
    }
    if ((total == 0) != (mass[i] == 0)) return INFINITY;
    if (total == 0) continue;
    Log[i] = std::log(total);
    log[i] = peak[i] / mtt::kLog2e + std::log(mass[i]);
    for (Index j = 0; j < n; ++j) {
      for (Index c = 0; c < E; ++c) Out[i * E + c] += w[j] * e[j] / total * value(j, c);
    }
    for (Index j = 0; j < n; ++j) {
      const double p = w[j] * e[j] / total;
      double gain = g_log[i];
      for (Index c = 0; c < E; ++c) gain += g[i * E + c] * (value(j, c) - Out[i * E + c]);
      for (Index c = 0; c < D; ++c) Dv[j * D + c] += p * g[i * E + c];
      for (Index c = 0; c < space; ++c) {
        const double by_logit = -2 * p * gain * offset(j, c);
        const double by_value = geometric ? p * g[i * E + D + c] : 0;
        Dq[i * K + c] -= scale * by_logit;
        Dk[j * K + c] += scale * (by_logit + by_value);
        const double term = offset(j, c) * (by_logit + by_value) / 2;
        Gamma += term;
        squares += term * term;
      }
      for (Index c = space; c < K; ++c) {
        Dq[i * K + c] += p * gain * k[j * K + c] / root;
        Dk[j * K + c] += p * gain * q[i * K + c] / root;
      }
      if (wants_dw || w[j] > 0) Dw[j] += e[j] / total * gain;
    }
  }
  const double size = std::max({1.0, std::fabs(Gamma), std::sqrt(squares)});
  return std::max({error(out, Out), error(log, Log), error(dq, Dq), error(dk, Dk), error(dv, Dv),
                   error(dw, Dw), error({float(dlog_gamma[0] / size)}, {Gamma / size})});
}

// What the layer's matrix takes from one row.
std::vector<double> prepared(std::vector<double> x, mtt::Before before) {
  if (before == mtt::Before::kGate) {
    const size_t half = x.size() / 2;
    for (size_t c = 0; c < half; ++c) x[c] *= x[half + c] / (1 + std::exp(-x[half + c]));
    return {x.begin(), x.begin() + half};
  }
  double mean = 0, variance = 0;
  for (double t : x) mean += before == mtt::Before::kRms ? 0 : t / x.size();
  for (double t : x) variance += (t - mean) * (t - mean) / x.size();
  for (double& t : x) {
    if (before == mtt::Before::kStandardise || before == mtt::Before::kRms) {
      t = (t - mean) / std::sqrt(variance + 0.125);
    }
    if (before == mtt::Before::kGelu) {
      t *= (1 + std::tanh(std::sqrt(2 / M_PI) * (t + 0.044715 * t * t * t))) / 2;
    }
  }
  return x;
}

double check_layer(Index m, Index A, Index B, mtt::Before before, Index parts) {
  const Index X = before == mtt::Before::kGate ? 2 * A : A;
  const Array x = normal(m * X), matrix = normal(A * B), bias = normal(B), g = normal(m * B);
  Array y(m * B, NAN), dx(m * X, NAN), dmatrix(A * B, NAN), dbias(B, NAN);
  const mtt::LayerInputs in{m, A, B, before, 0.125, x.data(), matrix.data()};
  forward_layer(mtt::MTT_TILES, in, bias.data(), in_turn(parts), {{y.data(), B}});
  backward_layer(mtt::MTT_TILES, in, {{g.data(), B}}, in_turn(parts), dx.data(), dmatrix.data(),
                 dbias.data());

  std::vector<double> Y(m * B), Dx(m * X), Dmatrix(A * B), Dbias(B);
  for (Index i = 0; i < m; ++i) {
    const std::vector<double> row(&x[i * X], &x[i * X] + X), h = prepared(row, before);
    std::vector<double> dh(A);
    for (Index b = 0; b < B; ++b) {
      Y[i * B + b] = bias[b];
      Dbias[b] += g[i * B + b];
      for (Index a = 0; a < A; ++a) {
        Y[i * B + b] += h[a] * matrix[a * B + b];
        Dmatrix[a * B + b] += h[a] * g[i * B + b];
        dh[a] += g[i * B + b] * double(matrix[a * B + b]);
      }
    }
    for (Index a = 0; a < X; ++a) {  // by finite differences
      std::vector<double> moved = row;
      moved[a] += 1e-7;
      moved = prepared(moved, before);
      for (Index c = 0; c < A; ++c) Dx[i * X + a] += dh[c] * (moved[c] - h[c]) / 1e-7;
    }
  }
  return std::max({error(y, Y), error(dx, Dx), error(dmatrix, Dmatrix), error(dbias, Dbias)});
}

// Over the whole range of floats. Beyond 1, the error is relative.
double check_logs() {
  Array x;
  for (double t = FLT_MIN; t < FLT_MAX; t *= 1.003) x.push_back(t);
  Array logs = x;
  mtt::MTT_TILES.logs(logs.size(), logs.data());
  double worst = 0;
  for (size_t i = 0; i < x.size(); ++i) {
    worst = std::max(worst, error({logs[i]}, {std::log2(double(x[i]))}));
  }
  return worst < 2e-7 ? worst : INFINITY;
}

int main() {
  const Index sizes[] = {0, 1, 7, 16, 33, 65, 97, 400}, dims[] = {1, 3, 8, 17, 70};
  double worst = 0;
  int count = 0;
  for (Index m : sizes) {
    for (Index n : sizes) {
      for (bool causal : {false, true}) {
        const Index K = dims[generator() % 5], D = dims[generator() % 5], parts = 1 + generator() % 3;
        worst = std::max(worst, check(m, n, K, D, causal, parts, generator() % 2));
        ++count;
      }
      const Index D = dims[generator() % 3], parts = 1 + generator() % 3;
      worst = std::max(worst, check(m, n == 400 ? 1601 : n, 1, D, false, parts, generator() % 2, 64));
      ++count;
    }
  }
  for (Index few : {0, 1, 33}) {
    for (bool causal : {false, true}) {
      const Index K = dims[generator() % 4], D = dims[generator() % 4], parts = 1 + generator() % 3;
      worst = std::max(worst, check(few, 2401, K, D, causal, parts, generator() % 2));
      worst = std::max(worst, check(2401, few, K, D, causal, parts, generator() % 2));
      count += 2;
    }
  }
  worst = std::max(worst, check_logs());
  for (Index m : {1, 7, 49, 101}) {
    for (Index A : dims) {
      using Before = mtt::Before;
      for (auto before : {Before::kNothing, Before::kStandardise, Before::kRms, Before::kGelu,
                          Before::kGate}) {
        const Index B = dims[generator() % 5], parts = 1 + generator() % 3;
        worst = std::max(worst, check_layer(m, A, B, before, parts));
        ++count;
      }
    }
  }
  std::printf("%d cases, worst error %.1e\n", count, worst);
  return worst < 2e-5 ? 0 : 1;
}

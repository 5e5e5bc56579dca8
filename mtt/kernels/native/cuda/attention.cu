// Weighted attention on an NVIDIA GPU. No array of queries by keys is ever stored.
//
// There are three passes: the averages, the queries' gradient and the keys' gradients. Each sums
// for the rows that a warp owns, so nothing is added across warps, and results repeat to the bit.

#include <cfloat>
#include <climits>
#include <cmath>

#include "places.cuh"

namespace mtt::cuda {
namespace {

constexpr float kSaturation = 79.85f;  // the log of `saturation` in mtt/measure/_dead.py
constexpr float kSlack = 4;            // by how much a logit may exceed the peak

// What a kernel is compiled for: the sizes of a key and of a value, and its kind.
enum class Kind { kRounded, kPrecise, kSpatial };

template <int kKeySize, int kValueSize, Kind kKind>
struct Sizes {
  static constexpr bool kPrecise = kKind != Kind::kRounded, kSpatial = kKind == Kind::kSpatial;
  static constexpr int K = kKeySize, D = kValueSize;
  static constexpr int kOwned = K + D <= (kPrecise ? 40 : 64) ? 32 : 16;  // rows, by a warp
  static constexpr int kCount = K + D <= 64 ? 64 : 32;                    // rows of a tile
  using Places = cuda::Places<kOwned, kCount, K>;
};

// exp(x), as a factor for the tensor cores. Unless a product is precise, they cut off its last 13
// bits, so it is raised by what those are worth on average.
template <bool kPrecise>
struct Exponential {
  static constexpr float kRaise = kPrecise ? 1 : 1.00035f, kLog2OfRaise = kPrecise ? 0 : 5.0485e-4f;

  MTT_DEVICE static float of(float x) { return fast_exp2(fmaf(x, 1.44269504f, kLog2OfRaise)); }
};

// sum += term, by Kahan's method: plain sums drift by 1e-4 over a million keys.
template <bool kPrecise>
MTT_DEVICE void accumulate(float& sum, float& lost, float term) {
  if constexpr (kPrecise) {
    const float before = sum, gain = lost + term;
    sum = before + gain;
    lost = gain - (sum - before);
  } else {
    sum += term;
  }
}

template <class S>
struct KeyTile {
  Tile<S::kCount, S::K> k;
  Tile<S::kCount, S::D> v;
  Column<S::kCount, float> log_w;
  Column<S::kCount, int> times;
};

// Calls use(logits, tile, step) for this warp's queries and each step of the keys. A hidden key has
// the logit -inf, and a step that has no other is skipped.
template <class S, class Use>
MTT_DEVICE void for_visible_keys(const Call& call, const Warp<S::kOwned>& warp,
                                 const typename S::Places& places, Use use) {
  __shared__ KeyTile<S> tiles[2];
  const auto k = warp.of_head(call.k, call.n, call.key_dim);
  const auto v = warp.of_head(call.v, call.n, S::D);
  const auto log_w = warp.of_example(call.log_w, call.n);
  const auto key_times = warp.of_example(call.key_times, call.n);
  const auto query_times = warp.of_example(call.query_times, call.m);
  const bool causal = key_times.data;

  const auto q = warp.template load<S::K>(warp.of_head(call.q, call.m, call.key_dim));
  int times[S::kOwned / 8], latest = INT_MIN;
  MTT_UNROLL for (int r = 0; r < S::kOwned / 8; ++r) {
    times[r] = warp.load(query_times, r, INT_MIN);
    latest = max(latest, times[r]);
  }
  for (int bits = 4; bits < kLanes; bits *= 2) latest = max(latest, from_partner(latest, bits));

  const auto fetch = [&](int turn, int first) {
    tiles[turn].k.fetch(k, first);
    tiles[turn].v.fetch(v, first);
    tiles[turn].log_w.fetch(log_w, first, -INFINITY);
    tiles[turn].times.fetch(key_times, first, INT_MAX);
    if constexpr (S::kSpatial) places.fetch(turn, k, first);
  };
  stream<S::kCount>(call.n, fetch, [&](Step step) {
    const KeyTile<S>& tile = tiles[step.turn];
    const int offset = step.offset;
    const auto matters = [&](int j) {
      return tile.log_w[j] != -INFINITY && (!causal || tile.times[j] <= latest);
    };
    if (warp.first >= call.m || !any_lane(matters(offset + lane()))) return;

    const auto log_w = [&](int, int c) { return of_column(tile.log_w.entries + offset, c); };
    auto logits = tile.k.template dots<S::kPrecise>(q, offset, log_w);
    if constexpr (S::kSpatial) places.subtract_squares(logits, step);
    if (causal) {
      logits.for_each([&](int r, int c) {
        if (tile.times[offset + column_of(c)] > times[r]) logits[r][c] = -INFINITY;
      });
    }
    use(logits, tile, step);
  });
}

template <class S>
__global__ void __launch_bounds__(kThreads, 1)
averages(const __grid_constant__ Forward call) {
  using Exp = Exponential<S::kPrecise>;
  constexpr int kRows = S::kOwned / 8;  // of this lane
  const Warp<S::kOwned> warp(call, call.m);
  const typename S::Places places(warp, warp.of_head(call.q, call.m, call.key_dim));
  Matrix<S::kOwned, S::D> out, lost;
  float peak[kRows], mass[kRows] = {}, lost_mass[kRows] = {};
  MTT_UNROLL for (int r = 0; r < kRows; ++r) peak[r] = -FLT_MAX;

  // The online softmax: what was summed under the old peak decays to the new one. Each row decides
  // for itself, so that not even its rounding depends on other queries.
  const auto raise_peak = [&](int r, float top) {
    if (top - peak[r] <= kSlack) return;
    const float decay = Exponential<true>::of(peak[r] - top);
    peak[r] = top;
    mass[r] *= decay;
    lost_mass[r] *= decay;
    MTT_UNROLL for (float& x : out[r]) x *= decay;
    MTT_UNROLL for (float& x : lost[r]) x *= decay;
  };
  for_visible_keys<S>(call, warp, places, [&](auto& p, const KeyTile<S>& tile, Step step) {
    float top[kRows];
    bool is_too_high = false;
    MTT_UNROLL for (int r = 0; r < kRows; ++r) {
      top[r] = peak[r];
      MTT_UNROLL for (float logit : p[r]) top[r] = fmaxf(top[r], logit);
      is_too_high |= top[r] - peak[r] > kSlack;
    }
    if (any_lane(is_too_high)) {
      MTT_UNROLL for (int r = 0; r < kRows; ++r) raise_peak(r, row_max(top[r]));
    }

    MTT_UNROLL for (int r = 0; r < kRows; ++r) {
      float sum = -0.0f;
      MTT_UNROLL for (float& logit : p[r]) sum += logit = Exp::of(logit - peak[r]);
      accumulate<S::kPrecise>(mass[r], lost_mass[r], sum);
    }
    const auto term = tile.v.template sums<S::kPrecise>(p, step.offset);
    out.for_each([&](int r, int c) { accumulate<S::kPrecise>(out[r][c], lost[r][c], term[r][c]); });
  });

  const auto peaks = warp.of_head(call.peak, call.m);
  const auto masses = warp.of_head(call.mass, call.m);
  MTT_UNROLL for (int r = 0; r < kRows; ++r) {
    const float total = row_sum(mass[r]) / Exp::kRaise, inverse = total == 0 ? 0 : 1 / total;
    MTT_UNROLL for (float& x : out[r]) x *= inverse;
    warp.store(total == 0 ? -INFINITY : peak[r], r, peaks);
    warp.store(total, r, masses);
  }
  warp.store(out, warp.of_head(call.out, call.m, S::D));
}

template <class S>
__global__ void __launch_bounds__(kThreads, 1)
query_gradient(const __grid_constant__ Backward call) {
  using Exp = Exponential<S::kPrecise>;
  constexpr int kRows = S::kOwned / 8;
  const Warp<S::kOwned> warp(call, call.m);
  const typename S::Places places(warp, warp.of_head(call.q, call.m, call.key_dim));
  const auto g = warp.template load<S::D>(warp.of_head(call.g, call.m, S::D));
  const auto peaks = warp.of_head(call.peak, call.m);
  const auto g_masses = warp.of_head(call.g_mass, call.m);
  float peak[kRows], g_mass[kRows];
  MTT_UNROLL for (int r = 0; r < kRows; ++r) {
    peak[r] = warp.load(peaks, r, 0.0f);
    g_mass[r] = warp.load(g_masses, r, 0.0f);
  }

  Matrix<S::kOwned, S::K> dq;
  for_visible_keys<S>(call, warp, places, [&](auto& logits, const KeyTile<S>& tile, Step step) {
    const auto by_mass = [&](int r, int) { return g_mass[r]; };
    auto ds = tile.v.template dots<S::kPrecise>(g, step.offset, by_mass);
    ds.for_each([&](int r, int c) { ds[r][c] *= Exp::of(logits[r][c] - peak[r]); });
    dq += tile.k.template sums<S::kPrecise>(ds, step.offset);
    if constexpr (S::kSpatial) places.pull_back(ds, step);
  });

  const auto dqs = warp.of_head(call.dq, call.m, call.key_dim);
  warp.store(dq, dqs);
  if constexpr (S::kSpatial) places.store_gradient(warp, dqs);
}

template <class S>
struct QueryTile {
  Tile<S::kCount, S::K> q;
  Tile<S::kCount, S::D> g;
  Column<S::kCount, float> peak, g_mass;
  Column<S::kCount, int> times;
};

// Here a warp owns keys, so the rows of the logits are keys, and their columns are queries.
template <class S>
__global__ void __launch_bounds__(kThreads, 1)
key_gradients(const __grid_constant__ Backward call) {
  using Exp = Exponential<S::kPrecise>;
  constexpr int kRows = S::kOwned / 8;
  __shared__ QueryTile<S> tiles[2];
  const Warp<S::kOwned> warp(call, call.n);
  const auto q = warp.of_head(call.q, call.m, call.key_dim);
  const auto g = warp.of_head(call.g, call.m, S::D);
  const auto peak = warp.of_head(call.peak, call.m);
  const auto g_mass = warp.of_head(call.g_mass, call.m);
  const auto query_times = warp.of_example(call.query_times, call.m);
  const bool causal = query_times.data;

  const auto keys = warp.of_head(call.k, call.n, call.key_dim);
  const typename S::Places places(warp, keys);
  const auto k = warp.template load<S::K>(keys);
  const auto v = warp.template load<S::D>(warp.of_head(call.v, call.n, S::D));
  const auto log_sizes = warp.of_example(call.log_size, call.n);
  const auto key_times = warp.of_example(call.key_times, call.n);
  float log_size[kRows];
  int times[kRows], earliest = INT_MAX;
  bool wanted = false;
  MTT_UNROLL for (int r = 0; r < kRows; ++r) {
    log_size[r] = warp.load(log_sizes, r, -INFINITY);
    times[r] = warp.load(key_times, r, INT_MAX);
    earliest = min(earliest, times[r]);
    wanted |= log_size[r] != -INFINITY;
  }
  for (int bits = 4; bits < kLanes; bits *= 2) {
    earliest = min(earliest, from_partner(earliest, bits));
  }
  wanted = any_lane(wanted);

  Matrix<S::kOwned, S::K> dk;
  Matrix<S::kOwned, S::D> dv;
  float dw[kRows] = {};
  const auto fetch = [&](int turn, int first) {
    tiles[turn].q.fetch(q, first);
    tiles[turn].g.fetch(g, first);
    tiles[turn].peak.fetch(peak, first, INFINITY);
    tiles[turn].g_mass.fetch(g_mass, first, 0.0f);
    tiles[turn].times.fetch(query_times, first, INT_MIN);
    if constexpr (S::kSpatial) places.fetch(turn, q, first);
  };
  stream<S::kCount>(call.m, fetch, [&](Step step) {
    const QueryTile<S>& tile = tiles[step.turn];
    const int offset = step.offset;
    if (!wanted || (causal && !any_lane(tile.times[offset + lane()] >= earliest))) return;

    const auto by_size = [&](int r, int) { return log_size[r]; };
    auto e = tile.q.template dots<S::kPrecise, Order::kTransposed>(k, offset, by_size);
    if constexpr (S::kSpatial) places.subtract_squares(e, step);
    if (causal) {
      e.for_each([&](int r, int c) {
        if (times[r] > tile.times[offset + column_of(c)]) e[r][c] = -INFINITY;
      });
    }
    e.for_each([&](int r, int c) {
      e[r][c] = Exp::of(fminf(e[r][c] - of_column(tile.peak.entries + offset, c), kSaturation));
    });
    dv += tile.g.template sums<S::kPrecise>(e, offset);

    const auto by_mass = [&](int, int c) { return of_column(tile.g_mass.entries + offset, c); };
    auto ds = tile.g.template dots<S::kPrecise>(v, offset, by_mass);
    MTT_UNROLL for (int r = 0; r < kRows; ++r) {
      float sum = -0.0f;
      MTT_UNROLL for (int c = 0; c < kStep / 4; ++c) sum += ds[r][c] *= e[r][c];
      dw[r] += sum;
    }
    dk += tile.q.template sums<S::kPrecise>(ds, offset);
    if constexpr (S::kSpatial) places.pull_back(ds, step);
  });

  const auto dks = warp.of_head(call.dk, call.n, call.key_dim);
  warp.store(dk, dks);
  if constexpr (S::kSpatial) places.store_gradient(warp, dks);
  warp.store(dv, warp.of_head(call.dv, call.n, S::D));
  const auto dws = warp.of_head(call.dw, call.n);
  MTT_UNROLL for (int r = 0; r < kRows; ++r) warp.store(row_sum(dw[r]) / Exp::kRaise, r, dws);
}

// Starts a pass in which the warps own these many rows of each head. A place may have up to D axes,
// which keeps a block within the 99 KB of shared memory that the smallest GPUs allow it.
template <class S, class Arguments>
const char* run(void (*kernel)(Arguments), const Arguments& call, int rows, void* stream) {
  constexpr int kPerAxis = S::Places::kBytesPerAxis;
  const Index blocks = Warp<S::kOwned>::blocks(call, rows);
  if (blocks > INT_MAX) return "the batch has too many heads for one launch";
  if (blocks == 0) return nullptr;
  return start(kernel, blocks, kThreads, call.space * kPerAxis, S::D * kPerAxis, stream, call);
}

template <class S>
const char* run(const Forward& call, void* stream) {
  return run<S>(averages<S>, call, call.m, stream);
}

template <class S>
const char* run(const Backward& call, void* stream) {
  const char* error = run<S>(query_gradient<S>, call, call.m, stream);
  return error ? error : run<S>(key_gradients<S>, call, call.n, stream);
}

// Finds the kernels for the call's sizes, in a list of pairs.
template <Kind kKind, int K, int D, int... kOthers, class Arguments>
const char* run_one_of(const Arguments& call, void* stream) {
  using S = Sizes<K, D, kKind>;
  const int place = (call.space + 3) / 4 * 4;
  if (call.key_dim == K + place && call.value_dim == D) return run<S>(call, stream);
  if constexpr (sizeof...(kOthers) > 0) {
    return run_one_of<kKind, kOthers...>(call, stream);
  } else {
    return "it has no kernel for heads of this size";
  }
}

// The sizes are those of _HEAD_SIZES and _SPATIAL_SIZES in mtt/kernels/_cuda.py.
template <Kind kKind, class Arguments>
const char* run_without_places(const Arguments& call, void* stream) {
  return run_one_of<kKind, 8, 8, 16, 16, 16, 24, 32, 32, 48, 48, 64, 64>(call, stream);
}

template <class Arguments>
const char* run_any(const Arguments& call, void* stream) {
  if (call.space) return run_one_of<Kind::kSpatial, 8, 16, 8, 24, 16, 48, 32, 80>(call, stream);
  if (call.precise) return run_without_places<Kind::kPrecise>(call, stream);
  return run_without_places<Kind::kRounded>(call, stream);
}

}  // namespace

const char* launch(const Forward& call, void* stream) { return run_any(call, stream); }
const char* launch(const Backward& call, void* stream) { return run_any(call, stream); }

const char* problem() { return ask_driver(); }

}  // namespace mtt::cuda

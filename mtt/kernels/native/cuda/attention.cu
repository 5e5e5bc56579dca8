// Weighted attention on an NVIDIA GPU. No array of queries by keys is ever stored.
//
// There are three passes: the averages, the queries' gradient and the keys' gradients. Each sums
// for the rows that a warp owns, so nothing is added across warps, and results repeat to the bit.

#include <cfloat>
#include <climits>
#include <cmath>

#include "tiles.cuh"

namespace mtt::cuda {
namespace {

constexpr int kStep = kLanes;          // the rows of a tile that a warp takes at once
constexpr float kSaturation = 79.85f;  // the log of `saturation` in mtt/measure/_dead.py

// What a kernel is compiled for: the sizes of a key and of a value, and its kind.
enum class Kind { kRounded, kPrecise, kSpatial };

template <int kKeySize, int kValueSize, Kind kKind>
struct Sizes {
  static constexpr bool kPrecise = kKind != Kind::kRounded, kSpatial = kKind == Kind::kSpatial;
  static constexpr int kInner = kKeySize, K = kInner + (kSpatial ? kPlace : 0), D = kValueSize;
  static constexpr int kOwned = K + D <= 40 ? 32 : 16;  // rows, by a warp
  static constexpr int kCount = K + D <= 64 ? 64 : 32;  // rows of a tile
};

// sum = sum * decay + term, by Kahan's method: plain sums drift by 1e-4 over a million keys.
template <bool kPrecise>
MTT_DEVICE void accumulate(float& sum, float& lost, float decay, float term) {
  if constexpr (kPrecise) {
    const float before = __fmul_rn(sum, decay), gain = fmaf(lost, decay, term);
    sum = before + gain;
    lost = gain - (sum - before);
  } else {
    sum = fmaf(sum, decay, term);
  }
}

// A warp's own queries or keys, and their logits with the rows of a tile.
template <class S, Order kOrder>
struct Owned {
  Matrix<S::kOwned, S::kInner> rows;
  float4 places[S::kOwned / 8];

  MTT_DEVICE Owned(const Warp<S::kOwned>& warp, Rows<const float, S::K> all)
      : rows(warp.template load<S::kInner>(all)) {
    if constexpr (S::kSpatial) {
      MTT_UNROLL for (int r = 0; r < S::kOwned / 8; ++r) places[r] = warp.place(all, r);
    }
  }

  // log_w(r, c) is the log of the key's weight in that entry.
  template <class LogWeight>
  MTT_DEVICE auto logits(const Call& call, const Tile<S::kCount, S::K>& tile, int offset,
                         LogWeight log_w) const {
    auto s = tile.template dots<S::kPrecise, kStep, kOrder>(rows, offset);
    s.for_each([&](int r, int c) { s[r][c] = fmaf(s[r][c], call.scale, log_w(r, c)); });
    if constexpr (S::kSpatial) {
      const auto subtract_square = [&](float float4::*axis) {
        s.for_each([&](int r, int c) {
          const float difference = places[r].*axis - tile.place(offset, c).*axis;
          s[r][c] = fmaf(-difference, difference, s[r][c]);
        });
      };
      subtract_square(&float4::x);
      subtract_square(&float4::y);
      if (call.space > 2) subtract_square(&float4::z);
    }
    return s;
  }
};

template <class S>
struct KeyTile {
  Tile<S::kCount, S::K> k;
  Tile<S::kCount, S::D> v;
  Column<S::kCount, float> log_w;
  Column<S::kCount, int> times;
};

// Calls use(logits, tile, offset) for this warp's queries and each step of the keys. A hidden key
// has the logit -inf, and a step that has no other is skipped.
template <class S, class Use>
MTT_DEVICE void for_visible_keys(const Call& call, const Warp<S::kOwned>& warp, Use use) {
  __shared__ KeyTile<S> tiles[2];
  const auto k = warp.template of_head<S::K>(call.k, call.n);
  const auto v = warp.template of_head<S::D>(call.v, call.n);
  const auto log_w = warp.of_example(call.log_w, call.n);
  const auto key_times = warp.of_example(call.key_times, call.n);
  const auto query_times = warp.of_example(call.query_times, call.m);
  const bool causal = key_times.data;

  const Owned<S, Order::kForward> q(warp, warp.template of_head<S::K>(call.q, call.m));
  int times[S::kOwned / 8], latest = INT_MIN;
  MTT_UNROLL for (int r = 0; r < S::kOwned / 8; ++r) {
    times[r] = warp.load(query_times, r, INT_MIN);
    latest = max(latest, times[r]);
  }
  for (int bits = 4; bits < kLanes; bits *= 2) latest = max(latest, from_partner(latest, bits));

  const auto fetch = [&](KeyTile<S>& tile, int first) {
    tile.k.fetch(k, first);
    tile.v.fetch(v, first);
    tile.log_w.fetch(log_w, first, -INFINITY);
    tile.times.fetch(key_times, first, INT_MAX);
  };
  stream<S::kCount, kStep>(tiles, call.n, fetch, [&](const KeyTile<S>& tile, int offset) {
    const auto matters = [&](int j) {
      return tile.log_w[j] != -INFINITY && (!causal || tile.times[j] <= latest);
    };
    if (warp.first >= call.m || !any_lane(matters(offset + lane()))) return;

    const auto of_column = [&](int, int c) { return tile.log_w[offset + column_of(c)]; };
    auto logits = q.logits(call, tile.k, offset, of_column);
    if (causal) {
      logits.for_each([&](int r, int c) {
        if (tile.times[offset + column_of(c)] > times[r]) logits[r][c] = -INFINITY;
      });
    }
    use(logits, tile, offset);
  });
}

template <class S>
__global__ void __launch_bounds__(kThreads, 1)
averages(const __grid_constant__ Forward call) {
  constexpr int kRows = S::kOwned / 8;  // of this lane
  const Warp<S::kOwned> warp(call, call.m);
  Matrix<S::kOwned, S::D> out, lost;
  float peak[kRows], mass[kRows] = {}, lost_mass[kRows] = {};
  MTT_UNROLL for (int r = 0; r < kRows; ++r) peak[r] = -FLT_MAX;

  // The online softmax: what was summed under the old peak decays to the new one.
  for_visible_keys<S>(call, warp, [&](auto& p, const KeyTile<S>& tile, int offset) {
    float decay[kRows];
    MTT_UNROLL for (int r = 0; r < kRows; ++r) {
      float top = peak[r], sum = 0;
      MTT_UNROLL for (float logit : p[r]) top = fmaxf(top, logit);
      top = row_max(top);
      MTT_UNROLL for (float& logit : p[r]) sum += logit = fast_exp(logit - top);
      decay[r] = fast_exp(peak[r] - top);
      peak[r] = top;
      accumulate<S::kPrecise>(mass[r], lost_mass[r], decay[r], sum);
    }
    const auto term = tile.v.template sums<S::kPrecise>(p, offset);
    out.for_each([&](int r, int c) {
      accumulate<S::kPrecise>(out[r][c], lost[r][c], decay[r], term[r][c]);
    });
  });

  const auto peaks = warp.template of_head<1>(call.peak, call.m);
  const auto masses = warp.template of_head<1>(call.mass, call.m);
  MTT_UNROLL for (int r = 0; r < kRows; ++r) {
    const float total = row_sum(mass[r]), inverse = total == 0 ? 0 : 1 / total;
    MTT_UNROLL for (float& x : out[r]) x *= inverse;
    warp.store(total == 0 ? -INFINITY : peak[r], r, peaks);
    warp.store(total, r, masses);
  }
  warp.store(out, warp.template of_head<S::D>(call.out, call.m));
}

template <class S>
__global__ void __launch_bounds__(kThreads, 1)
query_gradient(const __grid_constant__ Backward call) {
  constexpr int kRows = S::kOwned / 8;
  const Warp<S::kOwned> warp(call, call.m);
  const auto g = warp.template load<S::D>(warp.template of_head<S::D>(call.g, call.m));
  const auto peaks = warp.template of_head<1>(call.peak, call.m);
  const auto g_masses = warp.template of_head<1>(call.g_mass, call.m);
  float peak[kRows], g_mass[kRows];
  MTT_UNROLL for (int r = 0; r < kRows; ++r) {
    peak[r] = warp.load(peaks, r, 0.0f);
    g_mass[r] = warp.load(g_masses, r, 0.0f);
  }

  Matrix<S::kOwned, S::K> dq;
  for_visible_keys<S>(call, warp, [&](const auto& logits, const KeyTile<S>& tile, int offset) {
    auto ds = tile.v.template dots<S::kPrecise, kStep>(g, offset);
    ds.for_each([&](int r, int c) {
      ds[r][c] = fast_exp(logits[r][c] - peak[r]) * (ds[r][c] + g_mass[r]);
    });
    dq += tile.k.template sums<S::kPrecise>(ds, offset);
  });
  warp.store(dq, warp.template of_head<S::K>(call.dq, call.m));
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
  constexpr int kRows = S::kOwned / 8;
  __shared__ QueryTile<S> tiles[2];
  const Warp<S::kOwned> warp(call, call.n);
  const auto q = warp.template of_head<S::K>(call.q, call.m);
  const auto g = warp.template of_head<S::D>(call.g, call.m);
  const auto peak = warp.template of_head<1>(call.peak, call.m);
  const auto g_mass = warp.template of_head<1>(call.g_mass, call.m);
  const auto query_times = warp.of_example(call.query_times, call.m);
  const bool causal = query_times.data;

  const Owned<S, Order::kTransposed> k(warp, warp.template of_head<S::K>(call.k, call.n));
  const auto v = warp.template load<S::D>(warp.template of_head<S::D>(call.v, call.n));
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
  const auto fetch = [&](QueryTile<S>& tile, int first) {
    tile.q.fetch(q, first);
    tile.g.fetch(g, first);
    tile.peak.fetch(peak, first, 0.0f);
    tile.g_mass.fetch(g_mass, first, 0.0f);
    tile.times.fetch(query_times, first, INT_MIN);
  };
  stream<S::kCount, kStep>(tiles, call.m, fetch, [&](const QueryTile<S>& tile, int offset) {
    if (!wanted || (causal && !any_lane(tile.times[offset + lane()] >= earliest))) return;

    auto e = k.logits(call, tile.q, offset, [&](int r, int) { return log_size[r]; });
    e.for_each([&](int r, int c) {
      e[r][c] = fast_exp(fminf(e[r][c] - tile.peak[offset + column_of(c)], kSaturation));
    });
    if (causal) {
      e.for_each([&](int r, int c) {
        if (times[r] > tile.times[offset + column_of(c)]) e[r][c] = 0;
      });
    }
    dv += tile.g.template sums<S::kPrecise>(e, offset);

    auto ds = tile.g.template dots<S::kPrecise, kStep>(v, offset);
    float sum[kRows] = {};
    ds.for_each([&](int r, int c) {
      sum[r] += ds[r][c] = e[r][c] * (ds[r][c] + tile.g_mass[offset + column_of(c)]);
    });
    MTT_UNROLL for (int r = 0; r < kRows; ++r) dw[r] += sum[r];
    dk += tile.q.template sums<S::kPrecise>(ds, offset);
  });

  warp.store(dk, warp.template of_head<S::K>(call.dk, call.n));
  warp.store(dv, warp.template of_head<S::D>(call.dv, call.n));
  const auto dws = warp.template of_head<1>(call.dw, call.n);
  MTT_UNROLL for (int r = 0; r < kRows; ++r) warp.store(row_sum(dw[r]), r, dws);
}

// Starts a pass in which the warps own these many rows of each head.
template <class S, class Arguments>
const char* run(void (*kernel)(Arguments), const Arguments& call, int rows, void* stream) {
  const Index blocks = Warp<S::kOwned>::blocks(call, rows);
  if (blocks > INT_MAX) return "the batch has too many heads for one launch";
  return blocks ? start(kernel, blocks, kThreads, stream, call) : nullptr;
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
  if (call.key_dim == S::K && call.value_dim == S::D) return run<S>(call, stream);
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
  if (call.space) return run_one_of<Kind::kSpatial, 8, 16, 8, 24, 16, 40>(call, stream);
  if (call.precise) return run_without_places<Kind::kPrecise>(call, stream);
  return run_without_places<Kind::kRounded>(call, stream);
}

}  // namespace

const char* launch(const Forward& call, void* stream) { return run_any(call, stream); }
const char* launch(const Backward& call, void* stream) { return run_any(call, stream); }

const char* problem() { return ask_driver(); }

}  // namespace mtt::cuda

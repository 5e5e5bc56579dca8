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

constexpr float kSaturation = 79.85f;  // the log of `saturation` in mtt/measure/_dead.py

#ifndef MTT_OWNED
#define MTT_OWNED 32
#endif
#ifndef MTT_STEP
#define MTT_STEP 32
#endif
#ifndef MTT_COUNT
#define MTT_COUNT 64
#endif
#ifndef MTT_BLOCKS
#define MTT_BLOCKS 1
#endif
// What a kernel is compiled for: the sizes of a key and of a value, and the precision.
template <int kKeySize, int kValueSize, bool kIsPrecise>
struct Sizes {
  static constexpr int K = kKeySize, D = kValueSize;
  static constexpr bool kPrecise = kIsPrecise;
  static constexpr int kOwned = K + D <= 40 ? MTT_OWNED : 16;  // rows, by a warp
  static constexpr int kCount = K + D <= 64 ? MTT_COUNT : 32;  // rows of a tile
  static constexpr int kStep = MTT_STEP < kCount ? MTT_STEP : kCount;  // rows of a tile that a warp takes at once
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

// Tells whether any of a step's rows meets the condition.
template <int kStep, class Condition>
MTT_DEVICE bool any_row(int offset, Condition condition) {
  bool found = false;
  MTT_UNROLL for (int row = 0; row < kStep; row += kLanes) {
    found |= condition(offset + (row + lane()) % kStep);
  }
  return any_lane(found);
}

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
MTT_DEVICE void for_visible_keys(const Call& call, const Place<S::kOwned>& place, Use use) {
  __shared__ KeyTile<S> tiles[2];
  const auto k = place.template of_head<S::K>(call.k, call.n);
  const auto v = place.template of_head<S::D>(call.v, call.n);
  const auto log_w = place.of_example(call.log_w, call.n);
  const auto key_times = place.of_example(call.key_times, call.n);
  const bool causal = key_times.data;

  const auto q = place.load(place.template of_head<S::K>(call.q, call.m));
  int times[S::kOwned / 8], latest = INT_MIN;
  MTT_UNROLL for (int r = 0; r < S::kOwned / 8; ++r) {
    times[r] = place.load(place.of_example(call.query_times, call.m), r, INT_MIN);
    latest = max(latest, times[r]);
  }
  for (int bits = 4; bits < kLanes; bits *= 2) latest = max(latest, from_partner(latest, bits));

  const auto fetch = [&](KeyTile<S>& tile, int first) {
    tile.k.fetch(k, first);
    tile.v.fetch(v, first);
    tile.log_w.fetch(log_w, first, -INFINITY);
    tile.times.fetch(key_times, first, INT_MAX);
  };
  stream<S::kCount, S::kStep>(tiles, call.n, fetch, [&](const KeyTile<S>& tile, int offset) {
    const auto matters = [&](int j) {
      return tile.log_w[j] != -INFINITY && (!causal || tile.times[j] <= latest);
    };
    if (place.first >= call.m || !any_row<S::kStep>(offset, matters)) return;

    auto logits = tile.k.template dots<S::kPrecise, S::kStep>(q, offset);
    logits.for_each([&](int r, int c) {
      logits[r][c] = fmaf(logits[r][c], call.scale, tile.log_w[offset + column_of(c)]);
    });
    if (causal) {
      logits.for_each([&](int r, int c) {
        if (tile.times[offset + column_of(c)] > times[r]) logits[r][c] = -INFINITY;
      });
    }
    use(logits, tile, offset);
  });
}

template <class S>
__global__ void __launch_bounds__(kThreads, MTT_BLOCKS) averages(const __grid_constant__ Forward call) {
  constexpr int kRows = S::kOwned / 8;  // of this lane
  const Place<S::kOwned> place(call, call.m);
  Matrix<S::kOwned, S::D> out, lost;
  float peak[kRows], mass[kRows] = {}, lost_mass[kRows] = {};
  MTT_UNROLL for (int r = 0; r < kRows; ++r) peak[r] = -FLT_MAX;

  // The online softmax: what was summed under the old peak decays to the new one.
  for_visible_keys<S>(call, place, [&](auto& p, const KeyTile<S>& tile, int offset) {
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

  MTT_UNROLL for (int r = 0; r < kRows; ++r) {
    const float total = row_sum(mass[r]), inverse = total == 0 ? 0 : 1 / total;
    MTT_UNROLL for (float& x : out[r]) x *= inverse;
    place.store(total == 0 ? -INFINITY : peak[r], r, place.template of_head<1>(call.peak, call.m));
    place.store(total, r, place.template of_head<1>(call.mass, call.m));
  }
  place.store(out, place.template of_head<S::D>(call.out, call.m));
}

template <class S>
__global__ void __launch_bounds__(kThreads, MTT_BLOCKS) query_gradient(const __grid_constant__ Backward call) {
  constexpr int kRows = S::kOwned / 8;
  const Place<S::kOwned> place(call, call.m);
  const auto g = place.load(place.template of_head<S::D>(call.g, call.m));
  float peak[kRows], g_mass[kRows];
  MTT_UNROLL for (int r = 0; r < kRows; ++r) {
    peak[r] = place.load(place.template of_head<1>(call.peak, call.m), r, 0.0f);
    g_mass[r] = place.load(place.template of_head<1>(call.g_mass, call.m), r, 0.0f);
  }

  Matrix<S::kOwned, S::K> dq;
  for_visible_keys<S>(call, place, [&](const auto& logits, const KeyTile<S>& tile, int offset) {
    auto ds = tile.v.template dots<S::kPrecise, S::kStep>(g, offset);
    ds.for_each([&](int r, int c) {
      ds[r][c] = fast_exp(logits[r][c] - peak[r]) * (ds[r][c] + g_mass[r]);
    });
    dq += tile.k.template sums<S::kPrecise>(ds, offset);
  });
  place.store(dq, place.template of_head<S::K>(call.dq, call.m));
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
__global__ void __launch_bounds__(kThreads, MTT_BLOCKS) key_gradients(const __grid_constant__ Backward call) {
  constexpr int kRows = S::kOwned / 8;
  __shared__ QueryTile<S> tiles[2];
  const Place<S::kOwned> place(call, call.n);
  const auto q = place.template of_head<S::K>(call.q, call.m);
  const auto g = place.template of_head<S::D>(call.g, call.m);
  const auto peak = place.template of_head<1>(call.peak, call.m);
  const auto g_mass = place.template of_head<1>(call.g_mass, call.m);
  const auto query_times = place.of_example(call.query_times, call.m);
  const bool causal = query_times.data;

  const auto k = place.load(place.template of_head<S::K>(call.k, call.n));
  const auto v = place.load(place.template of_head<S::D>(call.v, call.n));
  float log_size[kRows];
  int times[kRows], earliest = INT_MAX;
  bool wanted = false;
  MTT_UNROLL for (int r = 0; r < kRows; ++r) {
    log_size[r] = place.load(place.of_example(call.log_size, call.n), r, -INFINITY);
    times[r] = place.load(place.of_example(call.key_times, call.n), r, INT_MAX);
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
  stream<S::kCount, S::kStep>(tiles, call.m, fetch, [&](const QueryTile<S>& tile, int offset) {
    const auto sees = [&](int i) { return tile.times[i] >= earliest; };
    if (!wanted || (causal && !any_row<S::kStep>(offset, sees))) return;

    auto e = tile.q.template dots<S::kPrecise, S::kStep, Order::kTransposed>(k, offset);
    e.for_each([&](int r, int c) {
      const float logit = fmaf(e[r][c], call.scale, log_size[r]);
      e[r][c] = fast_exp(fminf(logit - tile.peak[offset + column_of(c)], kSaturation));
    });
    if (causal) {
      e.for_each([&](int r, int c) {
        if (times[r] > tile.times[offset + column_of(c)]) e[r][c] = 0;
      });
    }
    dv += tile.g.template sums<S::kPrecise>(e, offset);

    auto ds = tile.g.template dots<S::kPrecise, S::kStep>(v, offset);
    float sum[kRows] = {};
    ds.for_each([&](int r, int c) {
      sum[r] += ds[r][c] = e[r][c] * (ds[r][c] + tile.g_mass[offset + column_of(c)]);
    });
    MTT_UNROLL for (int r = 0; r < kRows; ++r) dw[r] += sum[r];
    dk += tile.q.template sums<S::kPrecise>(ds, offset);
  });

  place.store(dk, place.template of_head<S::K>(call.dk, call.n));
  place.store(dv, place.template of_head<S::D>(call.dv, call.n));
  MTT_UNROLL for (int r = 0; r < kRows; ++r) {
    place.store(row_sum(dw[r]), r, place.template of_head<1>(call.dw, call.n));
  }
}

// Starts a pass in which the warps own these many rows of each head.
template <class S, class Arguments>
const char* run(void (*kernel)(Arguments), const Arguments& call, int rows, void* stream) {
  const Index blocks = Place<S::kOwned>::blocks(call, rows);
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
template <int K, int D, int... kOthers, class Arguments>
const char* run_one_of(const Arguments& call, void* stream) {
  if (call.key_dim == K && call.value_dim == D) {
    return call.precise ? run<Sizes<K, D, true>>(call, stream)
                        : run<Sizes<K, D, false>>(call, stream);
  }
  if constexpr (sizeof...(kOthers) > 0) return run_one_of<kOthers...>(call, stream);
  return "it has no kernel for heads of this size";
}

// The sizes of a key and of a value, as in _HEAD_SIZES of mtt/kernels/_cuda.py.
#ifndef MTT_HEAD_SIZES
#define MTT_HEAD_SIZES 8, 8, 8, 16, 16, 16, 16, 24, 32, 32, 48, 48, 64, 64
#endif

}  // namespace

const char* launch(const Forward& call, void* stream) {
  return run_one_of<MTT_HEAD_SIZES>(call, stream);
}

const char* launch(const Backward& call, void* stream) {
  return run_one_of<MTT_HEAD_SIZES>(call, stream);
}

const char* problem() { return ask_driver(); }

}  // namespace mtt::cuda

// The entry points that XLA calls: they find each head in the arrays and share out the heads.

#include <numeric>
#include <string_view>

#include "parallel.h"
#include "series.h"

#define MTT_EXPORT extern "C" __attribute__((visibility("default")))

namespace mtt {
namespace {

namespace ffi = xla::ffi;
using Array = ffi::Buffer<ffi::F32>;
using Times = ffi::Buffer<ffi::S32>;
using Result = ffi::ResultBuffer<ffi::F32>;
using Shape = ffi::Span<const std::int64_t>;

const Tiles* find_tiles(std::string_view name) {
#if defined(__x86_64__)
  if (name == "avx512" && __builtin_cpu_supports("avx512f")) return &avx512;
  if (name == "avx2" && __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) {
    return &avx2;
  }
#elif defined(__aarch64__)
  if (name == "neon") return &neon;
#endif
  return nullptr;
}

// The sizes of one call. Every array has the same number of batch axes, and an axis of length 1
// is broadcast, so that vmap copies nothing.
struct Layout {
  Shape batch;
  Index examples = 1, m, n, heads, key_dim, value_dim;

  Layout(Shape out, Shape k)
      : batch(out.begin(), out.size() - 3), m(out[batch.size()]), n(k[batch.size()]),
        heads(out[batch.size() + 1]), key_dim(k.back()), value_dim(out.back()) {
    for (Index length : batch) examples *= length;
  }

  template <class Buffer>
  auto* example(const Buffer& array, Index index) const {
    const Shape shape = array.dimensions();
    Index offset = 0, stride = 1;
    for (Index axis = shape.size() - 1; axis >= 0; stride *= shape[axis--]) {
      if (axis >= Index(batch.size())) continue;
      if (shape[axis] > 1) offset += index % batch[axis] * stride;
      index /= batch[axis];
    }
    return array.typed_data() + offset;
  }

  // Head number `head` of all the examples, in an array of shape (*batch, atoms, heads, dim).
  template <class T = const float>
  Rows<T> rows(const Array& array, Index head) const {
    const Index dim = array.dimensions().back();
    return {example(array, head / heads) + head % heads * dim, heads * dim};
  }

  Index threads(ffi::ThreadPool& pool) const {
    constexpr double kWorthWaking = 1e6;  // multiply-adds
    const double work = double(examples) * heads * m * n * (key_dim + value_dim + 8);
    return work < kWorthWaking ? 1 : std::max<Index>(1, pool.num_threads());
  }

  // Into how many parts to cut the `rows` of `whole` heads, so that threads have equal shares.
  static Index parts(Index threads, Index whole, Index rows) {
    if (whole >= 4 * threads) return 1;
    return std::clamp<Index>(rows / kStripe, 1, threads / std::gcd(threads, whole));
  }
};

struct Arguments {
  Array q, k, v, weights;
  Times query_times, key_times;
  bool causal;

  Inputs head(const Layout& at, Index head) const {
    const Index example = head / at.heads;
    return {at.m, at.n, at.key_dim, at.value_dim,
            at.rows(q, head), at.rows(k, head), at.rows(v, head), at.example(weights, example),
            causal ? at.example(query_times, example) : nullptr,
            causal ? at.example(key_times, example) : nullptr};
  }
};

// The heads that the series leaves to the tiles, or nothing if memory ran out.
// try_series(head, team) says whether it took that head.
template <class Try>
std::optional<std::vector<Index>> heads_left(ffi::ThreadPool& pool, const Layout& at, Index panels,
                                             const Try& try_series) {
  std::vector<Index> heads(at.examples * at.heads);
  std::iota(heads.begin(), heads.end(), 0);
  if (panels == 0) return heads;
  const Index threads = at.threads(pool), parts = at.parts(threads, heads.size(), at.n / 16);
  const Team team{parts, [&](const auto& body) {
    if (!parallel_for(pool, parts, parts, body)) throw std::bad_alloc();
  }};
  const bool ok = parallel_for(pool, threads, heads.size(), [&](Index head) {
    if (try_series(head, team)) heads[head] = -1;
  });
  if (!ok) return std::nullopt;
  heads.erase(std::remove(heads.begin(), heads.end(), -1), heads.end());
  return heads;
}

ffi::Error unsupported(std::string_view name) {
  return ffi::Error::InvalidArgument("This CPU lacks the instruction set " + std::string(name));
}

ffi::Error out_of_memory() {
  return {ffi::ErrorCode::kResourceExhausted, "The fused attention kernel ran out of memory"};
}

ffi::Error forward(ffi::ThreadPool pool, std::string_view instruction_set, bool causal,
                   Index panels, Array q, Array k, Array v, Array weights, Times query_times,
                   Times key_times, Result out, Result peak, Result mass) {
  const Tiles* tiles = find_tiles(instruction_set);
  if (!tiles) return unsupported(instruction_set);
  const Arguments arguments{q, k, v, weights, query_times, key_times, causal};
  const Layout at(out->dimensions(), k.dimensions());
  const auto outputs = [&](Index head) {
    const auto to = [&](Result& array) { return at.rows<float>(*array, head); };
    return ForwardOutputs{to(out), to(peak), to(mass)};
  };

  const auto heads = heads_left(pool, at, panels, [&](Index head, const auto& team) {
    return forward_series(*tiles, arguments.head(at, head), panels, team, outputs(head));
  });
  if (!heads) return out_of_memory();

  const Index threads = at.threads(pool), parts = at.parts(threads, heads->size(), at.m);
  const bool ok = parallel_for(pool, threads, heads->size() * parts, [&](Index item) {
    const Index head = (*heads)[item / parts];
    forward_head(*tiles, arguments.head(at, head), {item % parts, parts}, outputs(head));
  });
  return ok ? ffi::Error::Success() : out_of_memory();
}

ffi::Error backward(ffi::ThreadPool pool, std::string_view instruction_set, bool causal,
                    Index panels, Array q, Array k, Array v, Array weights, Times query_times,
                    Times key_times, bool wants_dw, Array out, Array peak, Array mass,
                    Array cotangent, Result dq, Result dk, Result dv, Result dw) {
  const Tiles* tiles = find_tiles(instruction_set);
  if (!tiles) return unsupported(instruction_set);
  const Arguments arguments{q, k, v, weights, query_times, key_times, causal};
  Layout at(dv->dimensions(), k.dimensions());
  at.m = q.dimensions()[at.batch.size()];
  const auto outputs = [&](Index head) {
    const auto to = [&](Result& array) { return at.rows<float>(*array, head); };
    return BackwardOutputs{to(dq), to(dk), to(dv), to(dw)};
  };

  const auto heads = heads_left(pool, at, panels, [&](Index head, const auto& team) {
    return backward_series(*tiles, arguments.head(at, head), panels, team,
                           at.rows(cotangent, head), wants_dw, outputs(head));
  });
  if (!heads) return out_of_memory();

  // Each part of a head has a term of dq. They are added in a fixed order, so results repeat.
  const Index threads = at.threads(pool), parts = at.parts(threads, heads->size(), at.n);
  const Index size = at.m * at.key_dim;
  const std::unique_ptr<float[]> terms(new (std::nothrow) float[heads->size() * (parts - 1) * size]);
  if (!terms) return out_of_memory();
  const auto term = [&](Index index, Index part) {
    return Rows<float>{terms.get() + (index * (parts - 1) + part - 1) * size, at.key_dim};
  };

  const bool ok = parallel_for(pool, threads, heads->size() * parts, [&](Index item) {
    const Index head = (*heads)[item / parts], part = item % parts;
    const auto from = [&](const Array& array) { return at.rows(array, head); };
    BackwardOutputs to = outputs(head);
    if (part > 0) to.dq = term(item / parts, part);
    backward_head(*tiles, arguments.head(at, head),
                  {from(out), from(peak), from(mass), from(cotangent)}, {part, parts}, wants_dw, to);
  });
  if (!ok) return out_of_memory();
  for (Index index = 0; index < Index(heads->size()); ++index) {
    const Rows<float> total = outputs((*heads)[index]).dq;
    for (Index part = 1; part < parts; ++part) {
      for (Index i = 0; i < at.m; ++i) {
        for (Index c = 0; c < at.key_dim; ++c) total[i][c] += term(index, part)[i][c];
      }
    }
  }
  return ffi::Error::Success();
}

auto bind_arguments() {
  return ffi::Ffi::Bind()
      .Ctx<ffi::ThreadPool>()
      .Attr<std::string_view>("instruction_set")
      .Attr<bool>("causal")
      .Attr<Index>("panels")
      .Arg<Array>().Arg<Array>().Arg<Array>().Arg<Array>()  // q, k, v, weights
      .Arg<Times>().Arg<Times>();
}

}  // namespace
}  // namespace mtt

MTT_EXPORT bool mtt_supports(const char* instruction_set) {
  return mtt::find_tiles(instruction_set) != nullptr;
}

MTT_EXPORT XLA_FFI_Error* mtt_forward(XLA_FFI_CallFrame* frame) {
  using mtt::Array;
  static auto* handler = mtt::bind_arguments()
      .Ret<Array>().Ret<Array>().Ret<Array>()  // out, peak, mass
      .To(mtt::forward).release();
  return handler->Call(frame);
}

MTT_EXPORT XLA_FFI_Error* mtt_backward(XLA_FFI_CallFrame* frame) {
  using mtt::Array;
  static auto* handler = mtt::bind_arguments()
      .Attr<bool>("wants_dw")
      .Arg<Array>().Arg<Array>().Arg<Array>().Arg<Array>()  // out, peak, mass, cotangent
      .Ret<Array>().Ret<Array>().Ret<Array>().Ret<Array>()  // dq, dk, dv, dw
      .To(mtt::backward).release();
  return handler->Call(frame);
}

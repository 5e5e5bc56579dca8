// Attention's entry points, as XLA calls them: they find the heads in the arrays and share them out.

#include <numeric>

#include "entry.h"
#include "series.h"
#include "slices.h"

namespace mtt {
namespace {

using Times = ffi::Buffer<ffi::S32>;
using Shape = ffi::Span<const std::int64_t>;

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
    return threads_for(pool, double(examples) * heads * m * n * (key_dim + value_dim + 8));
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

struct Arguments {
  Array q, k, v, weights;
  Times query_times, key_times;
  bool causal;
  Index space;

  Inputs head(const Layout& at, Index head) const {
    const Index example = head / at.heads;
    return {at.m, at.n, at.key_dim, at.value_dim,
            at.rows(q, head), at.rows(k, head), at.rows(v, head), at.example(weights, example),
            causal ? at.example(query_times, example) : nullptr,
            causal ? at.example(key_times, example) : nullptr, space};
  }
};

// The heads that the series leaves to the tiles. try_series(head, team) says whether it took one.
template <class Try>
std::vector<Index> heads_left(ffi::ThreadPool& pool, const Layout& at, Index panels,
                              const Try& try_series) {
  std::vector<Index> heads(at.examples * at.heads);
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

ffi::Error forward(ffi::ThreadPool pool, std::string_view instruction_set, bool causal,
                   Index panels, Index space, Array q, Array k, Array v, Array weights,
                   Times query_times, Times key_times, Result out, Result peak, Result mass) {
  const Arguments arguments{q, k, v, weights, query_times, key_times, causal, space};
  const Layout at(out->dimensions(), k.dimensions());
  const auto outputs = [&](Index head) {
    const auto to = [&](Result& array) { return at.rows<float>(*array, head); };
    return ForwardOutputs{to(out), to(peak), to(mass)};
  };

  for (Result* result : {&out, &peak, &mass}) prefer_huge_pages(*result);
  return with_tiles(instruction_set, [&](const Tiles& tiles) {
    if (panels == 0 && lopsided(at.m, at.n)) {
      return at.in_slices(
          pool, [&](Index head) { return ForwardHead{arguments.head(at, head), outputs(head)}; },
          [&](const auto& heads, const auto& team) { forward_in_slices(tiles, heads, team); });
    }
    const auto heads = heads_left(pool, at, panels, [&](Index head, const auto& team) {
      return forward_series(tiles, arguments.head(at, head), panels, team, outputs(head));
    });
    const Index parts = at.parts(at.threads(pool), heads.size(), at.m);
    at.share_out(pool, heads.size() * parts, [&](Index item) {
      const Index head = heads[item / parts];
      forward_head(tiles, arguments.head(at, head), {item % parts, parts}, outputs(head));
    });
  });
}

ffi::Error backward(ffi::ThreadPool pool, std::string_view instruction_set, bool causal,
                    Index panels, Index space, Array q, Array k, Array v, Array weights,
                    Times query_times, Times key_times, bool wants_dw, Array out, Array peak,
                    Array mass, Array cotangent, std::optional<Array> log_cotangent, Result dq,
                    Result dk, Result dv, Result dw) {
  const Arguments arguments{q, k, v, weights, query_times, key_times, causal, space};
  Layout at(dv->dimensions(), k.dimensions());
  at.m = q.dimensions()[at.batch.size()];
  const auto outputs = [&](Index head) {
    const auto to = [&](Result& array) { return at.rows<float>(*array, head); };
    return BackwardOutputs{to(dq), to(dk), to(dv), to(dw)};
  };
  const auto residuals = [&](Index head) {
    const auto from = [&](const Array& array) { return at.rows(array, head); };
    return Residuals{from(out), from(peak), from(mass), from(cotangent),
                     log_cotangent ? from(*log_cotangent) : Rows<const float>{}};
  };

  for (Result* result : {&dq, &dk, &dv, &dw}) prefer_huge_pages(*result);
  return with_tiles(instruction_set, [&](const Tiles& tiles) {
    if (panels == 0 && lopsided(at.m, at.n)) {
      const auto head_at = [&](Index head) {
        return BackwardHead{arguments.head(at, head), residuals(head), outputs(head)};
      };
      return at.in_slices(pool, head_at, [&](const auto& heads, const auto& team) {
        backward_in_slices(tiles, heads, wants_dw, team);
      });
    }
    const auto heads = heads_left(pool, at, panels, [&](Index head, const auto& team) {
      return backward_series(tiles, arguments.head(at, head), panels, team, residuals(head),
                             wants_dw, outputs(head));
    });
    const Index count = heads.size(), size = at.m * at.key_dim;
    const Index parts = at.parts(at.threads(pool), count, at.n);

    // Each part of a head has a term of dq. They are added in a fixed order, so results repeat.
    const Floats terms(count * (parts - 1) * size);
    const auto term = [&](Index index, Index part) {
      return Rows<float>{terms + (index * (parts - 1) + part - 1) * size, at.key_dim};
    };
    at.share_out(pool, count * parts, [&](Index item) {
      const Index head = heads[item / parts], part = item % parts;
      BackwardOutputs to = outputs(head);
      if (part > 0) to.dq = term(item / parts, part);
      backward_head(tiles, arguments.head(at, head), residuals(head), {part, parts}, wants_dw, to);
    });
    for (Index item = 0; item < count * parts; ++item) {
      if (item % parts == 0) continue;
      const Rows<float> total = outputs(heads[item / parts]).dq;
      const Rows<float> more = term(item / parts, item % parts);
      for (Index i = 0; i < at.m; ++i) {
        for (Index c = 0; c < at.key_dim; ++c) total[i][c] += more[i][c];
      }
    }
  });
}

auto bind_arguments() {
  return ffi::Ffi::Bind()
      .Ctx<ffi::ThreadPool>()
      .Attr<std::string_view>("instruction_set")
      .Attr<bool>("causal")
      .Attr<Index>("panels")
      .Attr<Index>("space")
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
      .OptionalArg<Array>()                                // the log-mass's cotangent
      .Ret<Array>().Ret<Array>().Ret<Array>().Ret<Array>()  // dq, dk, dv, dw
      .To(mtt::backward).release();
  return handler->Call(frame);
}

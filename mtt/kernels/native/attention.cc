// The entry points of attention and of geometric heads, as XLA calls them.

#include "schedule.h"

namespace mtt {
namespace {

Arguments arguments(bool causal, Array q, Array k, Array v, Array weights, Times query_times,
                    Times key_times) {
  if (!causal) return {q, k, v, weights, std::nullopt, std::nullopt};
  return {q, k, v, weights, query_times, key_times};
}

Inputs head_of(const Arguments& in, const Schedule& at, Index head) {
  const Index example = head / at.heads;
  return {at.m, at.n, at.key_dim, at.value_dim,
          at.rows(in.q, head), at.rows(in.k, head), at.rows(in.v, head),
          at.example(in.weights, example),
          in.query_times ? at.example(*in.query_times, example) : nullptr,
          in.key_times ? at.example(*in.key_times, example) : nullptr};
}

// Sets the first `space` coordinates of q and k apart as places.
Inputs with_leading_places(Inputs in, Index space) {
  in.places = {space, in.q, in.k};
  in.q = in.q.columns_from(space);
  in.k = in.k.columns_from(space);
  in.key_dim -= space;
  return in;
}

// What geometric heads take besides. The places have no axis for the heads.
struct Geometry {
  Array x, y, log_gamma, log_totals;

  Inputs added_to(Inputs in, const Schedule& at, Index head) const {
    const Index example = head / at.heads, space = x.dimensions().back();
    const float root_gamma = std::exp(at.example(log_gamma, example)[head % at.heads] / 2);
    in.places = {space, {at.example(x, example), space}, {at.example(y, example), space},
                 root_gamma, /*geometric=*/true, at.example(log_totals, example)};
    return in;
  }
};

// Runs pass(tiles, schedule), which fills the results. The first has a row for each query.
template <class Pass>
ffi::Error run(std::string_view instruction_set, const Arguments& in,
               std::initializer_list<Result*> results, const Pass& pass) {
  return with_layout(in, **results.begin(), [&](const Layout& at) {
    for (Result* result : results) prefer_huge_pages(*result);
    return with_tiles(instruction_set, [&](const Tiles& tiles) { pass(tiles, Schedule{at}); });
  });
}

ffi::Error forward(ffi::ThreadPool pool, std::string_view instruction_set, bool causal, Array q,
                   Array k, Array v, Array weights, Times query_times, Times key_times,
                   Index panels, Index space, Result out, Result peak, Result mass) {
  const Arguments in = arguments(causal, q, k, v, weights, query_times, key_times);
  const auto results = {&out, &peak, &mass};
  return run(instruction_set, in, results, [&](const Tiles& tiles, const Schedule& at) {
    forward_heads(pool, tiles, at, panels, [&](Index head) {
      return ForwardHead{with_leading_places(head_of(in, at, head), space),
                         {at.rows(out, head), at.rows(peak, head), at.rows(mass, head)}};
    });
  });
}

ffi::Error backward(ffi::ThreadPool pool, std::string_view instruction_set, bool causal, Array q,
                    Array k, Array v, Array weights, Times query_times, Times key_times,
                    Index panels, Index space, bool wants_dw, Array out, Array peak, Array mass,
                    Array cotangent, std::optional<Array> log_cotangent, Result dq, Result dk,
                    Result dv, Result dw) {
  const Arguments in = arguments(causal, q, k, v, weights, query_times, key_times);
  const auto results = {&dq, &dk, &dv, &dw};
  return run(instruction_set, in, results, [&](const Tiles& tiles, const Schedule& at) {
    backward_heads(pool, tiles, at, panels, wants_dw, [&](Index head) {
      const Rows<float> dx = at.rows(dq, head), dy = at.rows(dk, head);
      return BackwardHead{
          with_leading_places(head_of(in, at, head), space),
          {at.rows(out, head), at.rows(peak, head), at.rows(mass, head), at.rows(cotangent, head),
           log_cotangent ? at.rows(*log_cotangent, head) : Rows<const float>{}},
          {dx.columns_from(space), dy.columns_from(space), at.rows(dv, head), at.rows(dw, head),
           dx, dy}};
    });
  });
}

ffi::Error geometric_forward(ffi::ThreadPool pool, std::string_view instruction_set, bool causal,
                             Array q, Array k, Array v, Array weights, Times query_times,
                             Times key_times, Array x, Array y, Array log_gamma, Array log_totals,
                             Result out, Result peak, Result mass) {
  const Arguments in = arguments(causal, q, k, v, weights, query_times, key_times);
  const Geometry geometry{x, y, log_gamma, log_totals};
  const auto results = {&out, &peak, &mass};
  return run(instruction_set, in, results, [&](const Tiles& tiles, const Schedule& at) {
    forward_heads(pool, tiles, at, /*panels=*/0, [&](Index head) {
      return ForwardHead{geometry.added_to(head_of(in, at, head), at, head),
                         {at.rows(out, head), at.rows(peak, head), at.rows(mass, head)}};
    });
  });
}

ffi::Error geometric_backward(ffi::ThreadPool pool, std::string_view instruction_set, bool causal,
                              Array q, Array k, Array v, Array weights, Times query_times,
                              Times key_times, Array x, Array y, Array log_gamma,
                              Array log_totals, bool wants_dw, Array out, Array peak, Array mass,
                              Array cotangent, Result dq, Result dk, Result dv, Result dw,
                              Result dx, Result dy, Result dlog_gamma) {
  const Arguments in = arguments(causal, q, k, v, weights, query_times, key_times);
  const Geometry geometry{x, y, log_gamma, log_totals};
  const auto results = {&dq, &dk, &dv, &dw, &dx, &dy};
  return run(instruction_set, in, results, [&](const Tiles& tiles, const Schedule& at) {
    backward_heads(pool, tiles, at, /*panels=*/0, wants_dw, [&](Index head) {
      return BackwardHead{
          geometry.added_to(head_of(in, at, head), at, head),
          {at.rows(out, head), at.rows(peak, head), at.rows(mass, head), at.rows(cotangent, head)},
          {at.rows(dq, head), at.rows(dk, head), at.rows(dv, head), at.rows(dw, head),
           at.rows(dx, head), at.rows(dy, head)},
          dlog_gamma->typed_data() + head};
    });
  });
}

auto bind_arguments() {
  return ffi::Ffi::Bind()
      .Ctx<ffi::ThreadPool>()
      .Attr<std::string_view>("instruction_set")
      .Attr<bool>("causal")
      .Arg<Array>().Arg<Array>().Arg<Array>().Arg<Array>()  // q, k, v, weights
      .Arg<Times>().Arg<Times>();
}

auto bind_attention() { return bind_arguments().Attr<Index>("panels").Attr<Index>("space"); }

auto bind_geometry() {  // x, y, log_gamma, log_totals
  return bind_arguments().Arg<Array>().Arg<Array>().Arg<Array>().Arg<Array>();
}

}  // namespace
}  // namespace mtt

using mtt::Array;

MTT_EXPORT bool mtt_supports(const char* instruction_set) {
  return mtt::find_tiles(instruction_set) != nullptr;
}

MTT_EXPORT XLA_FFI_Error* mtt_forward(XLA_FFI_CallFrame* frame) {
  static auto* handler = mtt::bind_attention()
      .Ret<Array>().Ret<Array>().Ret<Array>()  // out, peak, mass
      .To(mtt::forward).release();
  return handler->Call(frame);
}

MTT_EXPORT XLA_FFI_Error* mtt_backward(XLA_FFI_CallFrame* frame) {
  static auto* handler = mtt::bind_attention()
      .Attr<bool>("wants_dw")
      .Arg<Array>().Arg<Array>().Arg<Array>().Arg<Array>()  // out, peak, mass, cotangent
      .OptionalArg<Array>()                                 // the log-mass's cotangent
      .Ret<Array>().Ret<Array>().Ret<Array>().Ret<Array>()  // dq, dk, dv, dw
      .To(mtt::backward).release();
  return handler->Call(frame);
}

MTT_EXPORT XLA_FFI_Error* mtt_geometric_forward(XLA_FFI_CallFrame* frame) {
  static auto* handler = mtt::bind_geometry()
      .Ret<Array>().Ret<Array>().Ret<Array>()  // out, peak, mass
      .To(mtt::geometric_forward).release();
  return handler->Call(frame);
}

MTT_EXPORT XLA_FFI_Error* mtt_geometric_backward(XLA_FFI_CallFrame* frame) {
  static auto* handler = mtt::bind_geometry()
      .Attr<bool>("wants_dw")
      .Arg<Array>().Arg<Array>().Arg<Array>().Arg<Array>()  // out, peak, mass, cotangent
      .Ret<Array>().Ret<Array>().Ret<Array>().Ret<Array>()  // dq, dk, dv, dw
      .Ret<Array>().Ret<Array>().Ret<Array>()               // dx, dy, dlog_gamma
      .To(mtt::geometric_backward).release();
  return handler->Call(frame);
}

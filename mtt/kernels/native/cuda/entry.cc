// The entry points of the CUDA kernel, as XLA calls them: they describe the arrays, and launch it.

#include "../layout.h"
#include "call.h"

namespace mtt::cuda {
namespace {

using AnyTimes = std::optional<Times>;

struct Settings {
  Index space;
  bool precise;
};

// Fills in what both passes share, and launches the call.
template <class Pass>
ffi::Error submit(Pass call, const Layout& at, const Arguments& in, Settings settings,
                  void* stream) {
  if (std::max(at.m, at.n) > INT_MAX / 2) return refusal("there are more than 2^30 atoms");
  call.batch = at.batch;
  call.m = at.m;
  call.n = at.n;
  call.heads = at.heads;
  call.key_dim = at.key_dim;
  call.value_dim = at.value_dim;
  call.space = settings.space;
  call.precise = settings.precise;
  call.q = at.input(in.q);
  call.k = at.input(in.k);
  call.v = at.input(in.v);
  call.log_w = at.input(in.weights);
  if (in.query_times) {
    call.query_times = at.input(*in.query_times);
    call.key_times = at.input(*in.key_times);
  }
  const char* error = launch(call, stream);
  return error ? refusal(error) : ffi::Error::Success();
}

ffi::Error forward(void* stream, Index space, bool precise, Array q, Array k, Array v, Array log_w,
                   AnyTimes query_times, AnyTimes key_times, Result out, Result peak, Result mass) {
  const Arguments in{q, k, v, log_w, query_times, key_times};
  return with_layout(in, out, [&](const Layout& at) {
    Forward call;
    call.out = at.output(out);
    call.peak = at.output(peak);
    call.mass = at.output(mass);
    return submit(call, at, in, {space, precise}, stream);
  });
}

ffi::Error backward(void* stream, Index space, bool precise, Array q, Array k, Array v, Array log_w,
                    Array log_size, Array peak, Array g, Array g_mass, AnyTimes query_times,
                    AnyTimes key_times, Result dq, Result dk, Result dv, Result dw) {
  const Arguments in{q, k, v, log_w, query_times, key_times};
  return with_layout(in, dq, [&](const Layout& at) {
    Backward call;
    call.log_size = at.input(log_size);
    call.peak = at.input(peak);
    call.g = at.input(g);
    call.g_mass = at.input(g_mass);
    call.dq = at.output(dq);
    call.dk = at.output(dk);
    call.dv = at.output(dv);
    call.dw = at.output(dw);
    return submit(call, at, in, {space, precise}, stream);
  });
}

auto bind_arguments() {
  return ffi::Ffi::Bind()
      .Ctx<ffi::PlatformStream<void*>>()
      .Attr<Index>("space")
      .Attr<bool>("precise")
      .Arg<Array>().Arg<Array>().Arg<Array>().Arg<Array>();  // q, k, v, log_w
}

// The handlers do nothing but launch kernels, so XLA may record them in a CUDA graph.
constexpr auto kRecordable = ffi::Traits::kCmdBufferCompatible;

}  // namespace
}  // namespace mtt::cuda

MTT_EXPORT const char* mtt_cuda_problem() { return mtt::cuda::problem(); }

MTT_EXPORT XLA_FFI_Error* mtt_cuda_forward(XLA_FFI_CallFrame* frame) {
  using namespace mtt;
  using namespace mtt::cuda;
  static auto* handler = bind_arguments()
      .OptionalArg<Times>().OptionalArg<Times>()
      .Ret<Array>().Ret<Array>().Ret<Array>()  // out, peak, mass
      .To(forward, {kRecordable}).release();
  return handler->Call(frame);
}

MTT_EXPORT XLA_FFI_Error* mtt_cuda_backward(XLA_FFI_CallFrame* frame) {
  using namespace mtt;
  using namespace mtt::cuda;
  static auto* handler = bind_arguments()
      .Arg<Array>().Arg<Array>().Arg<Array>().Arg<Array>()  // log_size, peak, g, g_mass
      .OptionalArg<Times>().OptionalArg<Times>()
      .Ret<Array>().Ret<Array>().Ret<Array>().Ret<Array>()  // dq, dk, dv, dw
      .To(backward, {kRecordable}).release();
  return handler->Call(frame);
}

// The entry points of the CUDA kernel, as XLA calls them: they describe the arrays, and launch it.

#include <algorithm>
#include <climits>
#include <optional>
#include <string>

#include "../buffers.h"
#include "call.h"

namespace mtt::cuda {
namespace {

using AnyTimes = std::optional<Times>;

// The batch axes of a result of shape (*batch, atoms, heads, dim). Every array has as many.
struct Batch {
  Shape lengths;

  explicit Batch(Shape result) : lengths(result.begin(), result.size() - 3) {}

  template <class Buffer>
  auto operator()(const Buffer& array) const {
    const Shape shape = array.dimensions();
    Index size = 1;
    for (size_t axis = lengths.size(); axis < shape.size(); ++axis) size *= shape[axis];
    unsigned broadcast = 0;
    for (int axis = lengths.size() - 1, bit = 0; axis >= 0; --axis) {
      if (lengths[axis] != 1) broadcast |= unsigned(shape[axis] == 1) << bit++;
    }
    return Found<std::remove_pointer_t<decltype(array.typed_data())>>{
        array.typed_data(), size, broadcast};
  }

  // Converts to a Batched of either constness.
  template <class T>
  struct Found : Batched<T> {
    operator Batched<const T>() const { return {this->data, this->size, this->broadcast}; }
  };
};

struct Arguments {
  float scale;
  Index space;
  bool precise;
  Array q, k, v, log_w;
  AnyTimes query_times, key_times;

  // Fills in what both passes share, and launches the call.
  template <class Pass>
  ffi::Error submit(Pass call, const Batch& batch, void* stream) const {
    const size_t atoms = batch.lengths.size();
    for (int axis = atoms - 1; axis >= 0; --axis) {
      if (batch.lengths[axis] == 1) continue;
      if (call.axes == kMostAxes) return failure("the batch has too many axes");
      call.batch[call.axes++] = batch.lengths[axis];
      call.examples *= batch.lengths[axis];
    }
    if (std::max(q.dimensions()[atoms], k.dimensions()[atoms]) > INT_MAX / 2) {
      return failure("there are more than 2^30 atoms");
    }
    call.m = q.dimensions()[atoms];
    call.n = k.dimensions()[atoms];
    call.heads = k.dimensions()[atoms + 1];
    call.key_dim = k.dimensions().back();
    call.value_dim = v.dimensions().back();
    call.scale = scale;
    call.space = space;
    call.precise = precise;
    call.q = batch(q);
    call.k = batch(k);
    call.v = batch(v);
    call.log_w = batch(log_w);
    if (query_times && key_times) {
      call.query_times = batch(*query_times);
      call.key_times = batch(*key_times);
    }
    const char* error = launch(call, stream);
    return error ? failure(error) : ffi::Error::Success();
  }

  static ffi::Error failure(const std::string& cause) {
    return ffi::Error::Internal("mtt's CUDA kernel could not start: " + cause +
                                ". Use kernel=mtt.kernels.Tiled().");
  }
};

ffi::Error forward(void* stream, float scale, Index space, bool precise, Array q, Array k, Array v,
                   Array log_w, AnyTimes query_times, AnyTimes key_times, Result out, Result peak,
                   Result mass) {
  const Batch batch(out->dimensions());
  Forward call;
  call.out = batch(*out);
  call.peak = batch(*peak);
  call.mass = batch(*mass);
  const Arguments arguments{scale, space, precise, q, k, v, log_w, query_times, key_times};
  return arguments.submit(call, batch, stream);
}

ffi::Error backward(void* stream, float scale, Index space, bool precise, Array q, Array k, Array v,
                    Array log_w, Array log_size, Array peak, Array g, Array g_mass,
                    AnyTimes query_times, AnyTimes key_times, Result dq, Result dk, Result dv,
                    Result dw) {
  const Batch batch(dq->dimensions());
  Backward call;
  call.log_size = batch(log_size);
  call.peak = batch(peak);
  call.g = batch(g);
  call.g_mass = batch(g_mass);
  call.dq = batch(*dq);
  call.dk = batch(*dk);
  call.dv = batch(*dv);
  call.dw = batch(*dw);
  const Arguments arguments{scale, space, precise, q, k, v, log_w, query_times, key_times};
  return arguments.submit(call, batch, stream);
}

auto bind_arguments() {
  return ffi::Ffi::Bind()
      .Ctx<ffi::PlatformStream<void*>>()
      .Attr<float>("scale")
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

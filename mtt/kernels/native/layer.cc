// The entry points of a linear layer, as XLA calls them.

#include "entry.h"
#include "layers.h"

namespace mtt {
namespace {

LayerInputs inputs(std::string_view before, float epsilon, const Array& x, const Array& matrix) {
  const Before step = before == "standardise" ? Before::kStandardise
                      : before == "rms"       ? Before::kRms
                      : before == "gelu"      ? Before::kGelu
                      : before == "gate"      ? Before::kGate
                                              : Before::kNothing;
  return {x.dimensions()[0], matrix.dimensions()[0], matrix.dimensions()[1], step, epsilon,
          x.typed_data(), matrix.typed_data()};
}

// Several parts for each thread, as XLA may be keeping some of the threads busy.
auto team_for(ffi::ThreadPool& pool, const LayerInputs& in) {
  const Index threads = threads_for(pool, double(in.rows) * in.in * in.out);
  return team(pool, threads, std::clamp<Index>(in.rows / (8 * kLayerRows), 1, 4 * threads));
}

ffi::Error forward(ffi::ThreadPool pool, std::string_view instruction_set, std::string_view before,
                   float epsilon, Array x, Array matrix, Array bias, ffi::RemainingRets results) {
  return with_tiles(instruction_set, [&](const Tiles& tiles) {
    std::vector<Columns<float>> outputs;
    for (size_t i = 0; i < results.size(); ++i) {
      Result y = *results.get<Array>(i);
      prefer_huge_pages(y);
      outputs.push_back({y->typed_data(), y->dimensions()[1]});
    }
    const LayerInputs in = inputs(before, epsilon, x, matrix);
    forward_layer(tiles, in, bias.typed_data(), team_for(pool, in), outputs);
  });
}

ffi::Error backward(ffi::ThreadPool pool, std::string_view instruction_set, std::string_view before,
                    float epsilon, Array x, Array matrix, ffi::RemainingArgs arguments, Result dx,
                    Result dmatrix, Result dbias) {
  return with_tiles(instruction_set, [&](const Tiles& tiles) {
    std::vector<Columns<const float>> cotangents;
    for (size_t i = 0; i < arguments.size(); ++i) {
      const Array g = *arguments.get<Array>(i);
      cotangents.push_back({g.typed_data(), g.dimensions()[1]});
    }
    prefer_huge_pages(dx);
    const LayerInputs in = inputs(before, epsilon, x, matrix);
    backward_layer(tiles, in, cotangents, team_for(pool, in), dx->typed_data(),
                   dmatrix->typed_data(), dbias->typed_data());
  });
}

auto bind_arguments() {
  return ffi::Ffi::Bind()
      .Ctx<ffi::ThreadPool>()
      .Attr<std::string_view>("instruction_set")
      .Attr<std::string_view>("before")
      .Attr<float>("epsilon")
      .Arg<Array>().Arg<Array>();  // x, matrix
}

}  // namespace
}  // namespace mtt

MTT_EXPORT XLA_FFI_Error* mtt_layer_forward(XLA_FFI_CallFrame* frame) {
  static auto* handler = mtt::bind_arguments()
      .Arg<mtt::Array>()  // bias
      .RemainingRets()
      .To(mtt::forward).release();
  return handler->Call(frame);
}

MTT_EXPORT XLA_FFI_Error* mtt_layer_backward(XLA_FFI_CallFrame* frame) {
  using mtt::Array;
  static auto* handler = mtt::bind_arguments()
      .RemainingArgs()                         // the outputs' cotangents
      .Ret<Array>().Ret<Array>().Ret<Array>()  // dx, dmatrix, dbias
      .To(mtt::backward).release();
  return handler->Call(frame);
}

// The whole CUDA library, built for XLA's CPU back end. That has no stream to offer.

#include "xla/ffi/api/ffi.h"

namespace xla::ffi {

template <class T>
struct NoStream {};

template <class T>
struct CtxDecoding<NoStream<T>> {
  using Type = T;
  static std::optional<T> Decode(const XLA_FFI_Api*, XLA_FFI_ExecutionContext*, DiagnosticEngine&) {
    return T{};
  }
};

}  // namespace xla::ffi

#define PlatformStream NoStream
#include "attention.cu"
#include "entry.cc"

// XLA's arrays, as the entry points for the CPU and for CUDA both receive them.
#pragma once

#include <cstdint>

#include "xla/ffi/api/ffi.h"

#define MTT_EXPORT extern "C" __attribute__((visibility("default")))

namespace mtt {

namespace ffi = xla::ffi;
using Array = ffi::Buffer<ffi::F32>;
using Result = ffi::ResultBuffer<ffi::F32>;
using Times = ffi::Buffer<ffi::S32>;
using Shape = ffi::Span<const std::int64_t>;

}  // namespace mtt

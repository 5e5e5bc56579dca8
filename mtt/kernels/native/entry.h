// What the CPU's entry points have in common.
#pragma once

#if defined(__linux__)
#include <sys/mman.h>
#endif

#include <string>
#include <string_view>

#include "buffers.h"
#include "parallel.h"

namespace mtt {

inline const Tiles* find_tiles(std::string_view name) {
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

// How many threads to wake for so many multiply-adds.
inline Index threads_for(ffi::ThreadPool& pool, double work) {
  return work < 1e6 ? 1 : std::max<Index>(1, pool.num_threads());
}

// XLA's large results are fresh memory, and touching that a small page at a time can take as long
// as the arithmetic. NumPy gives the same hint for its arrays.
inline void prefer_huge_pages([[maybe_unused]] Result& result) {
#if defined(MADV_HUGEPAGE)
  constexpr std::uintptr_t kHuge = 2 << 20;
  if (result->size_bytes() < kHuge / 2) return;
  const auto start = reinterpret_cast<std::uintptr_t>(result->untyped_data());
  const auto first = start / kHuge * kHuge;
  const auto end = (start + result->size_bytes() + kHuge - 1) / kHuge * kHuge;
  madvise(reinterpret_cast<void*>(first), end - first, MADV_HUGEPAGE);
#endif
}

// Runs body(tiles), and turns what can go wrong into an error for XLA.
template <class Body>
ffi::Error with_tiles(std::string_view name, Body body) {
  const Tiles* tiles = find_tiles(name);
  if (!tiles) {
    return ffi::Error::InvalidArgument("This CPU lacks the instruction set " + std::string(name));
  }
  try {
    body(*tiles);
  } catch (const std::bad_alloc&) {
    return {ffi::ErrorCode::kResourceExhausted, "mtt's C++ kernel ran out of memory"};
  }
  return ffi::Error::Success();
}

}  // namespace mtt

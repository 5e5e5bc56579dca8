// A parallel loop on XLA's thread pool.
#pragma once

#include <algorithm>
#include <atomic>
#include <memory>
#include <new>
#include <thread>

#include "tiles.h"
#include "xla/ffi/api/ffi.h"

namespace mtt {

// Runs body(i) for i in [0, count) on up to `threads` threads, and returns false if memory ran out.
//
// The caller may itself be one of the pool's threads. So it works too, and waits only for items
// that another thread has begun. A helper that starts late finds nothing left and never
// touches `body`.
template <class Body>
bool parallel_for(xla::ffi::ThreadPool& pool, Index threads, Index count, const Body& body) {
  struct Progress {
    std::atomic<Index> begun{0}, finished{0};
    std::atomic<bool> ok{true};
  };
  const auto progress = std::make_shared<Progress>();
  const auto work = [progress, count, body = &body] {
    for (Index i; (i = progress->begun++) < count; ++progress->finished) {
      try {
        (*body)(i);
      } catch (const std::bad_alloc&) {
        progress->ok = false;
      }
    }
  };
  for (Index helper = 1; helper < std::min(threads, count); ++helper) {
    pool.Schedule([work] { work(); });
  }
  work();
  while (progress->finished < count) std::this_thread::yield();
  return progress->ok;
}

}  // namespace mtt

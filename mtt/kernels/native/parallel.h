// A parallel loop on XLA's thread pool.
#pragma once

#include <algorithm>
#include <atomic>
#include <memory>
#include <new>
#include <thread>

#include "team.h"
#include "xla/ffi/api/ffi.h"

namespace mtt {

// Runs body(i) for i in [0, count) on up to `threads` threads. It passes on a bad_alloc.
//
// The caller may itself be one of the pool's threads. So it works too, and waits only for items
// that another thread has begun. A helper that starts late finds nothing left and never
// touches `body`.
template <class Body>
void parallel_for(xla::ffi::ThreadPool& pool, Index threads, Index count, const Body& body) {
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
  if (!progress->ok) throw std::bad_alloc();
}

inline auto team(xla::ffi::ThreadPool& pool, Index threads, Index parts) {
  return Team{parts, [=, &pool](const auto& body) { parallel_for(pool, threads, parts, body); }};
}

}  // namespace mtt

// Stands in for mtt/kernels/native/cuda/hardware.cuh, so that the same kernels run on a CPU.
//
// The blocks run one after another. Each thread of a block is a coroutine, which gives way at a
// barrier. A warp runs ahead of the others for as long as it may, and a copy to shared memory holds
// NaN until it is waited for. So a missing barrier gives a wrong result each time.
#pragma once

#include <ucontext.h>

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <functional>
#include <memory>
#include <vector>

#define MTT_DEVICE inline
#define MTT_SELDOM inline
#define MTT_UNROLL
#define MTT_ROLLED
#define __global__
#define __grid_constant__
#define __launch_bounds__(...)
#define __shared__ static thread_local

namespace mtt::cuda {

using std::max;
using std::min;

struct alignas(8) float2 { float x, y; };
struct alignas(16) float4 { float x, y, z, w; };

template <class To, class From>
To same_bits(From from) {
  To to;
  std::memcpy(&to, &from, sizeof to);
  return to;
}
inline unsigned __float_as_uint(float x) { return same_bits<unsigned>(x); }
inline float __uint_as_float(unsigned x) { return same_bits<float>(x); }

namespace host {

constexpr int kStack = 1 << 18;  // bytes

struct Copy {
  void* to;
  const void* from;
  int bytes;
};

struct Thread {
  enum State { kReady, kAtWarpBarrier, kAtBlockBarrier, kDone } state;
  ucontext_t context;
  std::unique_ptr<char[]> stack{new char[kStack]};
  std::vector<Copy> copies;
  float offered[2][6];  // to the warp. There are two sets, so that one barrier is enough.
  int turn;
};

struct Block {
  unsigned index;
  int current;
  std::vector<Thread> threads;
  std::vector<float4> extra_memory;
  ucontext_t scheduler;
  std::function<void()> kernel;
};

inline thread_local Block block;

inline Thread& self() { return block.threads[block.current]; }

inline void give_way(Thread::State state) {
  self().state = state;
  swapcontext(&self().context, &block.scheduler);
}

// Offers these numbers to the warp. The result gives those of any lane.
template <int kCount>
auto exchange(const float (&numbers)[kCount]) {
  const int turn = self().turn ^= 1;
  std::memcpy(self().offered[turn], numbers, sizeof numbers);
  give_way(Thread::kAtWarpBarrier);
  const Thread* warp = &block.threads[block.current / 32 * 32];
  return [warp, turn](int lane) { return warp[lane].offered[turn]; };
}

// Runs a warp to the block's next barrier. It returns the lanes' state, or kReady if they differ.
inline Thread::State run_warp(int first) {
  for (;;) {
    for (block.current = first; block.current < first + 32; ++block.current) {
      swapcontext(&block.scheduler, &self().context);
    }
    const Thread::State state = block.threads[first].state;
    for (int lane = 1; lane < 32; ++lane) {
      if (block.threads[first + lane].state != state) return Thread::kReady;
    }
    if (state != Thread::kAtWarpBarrier) return state;
  }
}

inline const char* run_block() {
  for (Thread& thread : block.threads) {
    thread.turn = 0;
    getcontext(&thread.context);
    thread.context.uc_stack = {thread.stack.get(), 0, kStack};
    makecontext(&thread.context, [] { block.kernel(), give_way(Thread::kDone); }, 0);
  }
  for (;;) {
    const Thread::State state = run_warp(0);
    for (int first = 32; first < int(block.threads.size()); first += 32) {
      if (run_warp(first) != state) return "the warps of a block reached different barriers";
    }
    if (state == Thread::kReady) return "the lanes of a warp reached different barriers";
    if (state == Thread::kDone) return nullptr;
  }
}

inline float first_11_bits(float x) { return __uint_as_float(__float_as_uint(x) & 0xffffe000); }

inline float towards_zero(double x) {
  const float nearest = x;
  return std::isfinite(nearest) && std::fabs(nearest) > std::fabs(x) ? std::nextafterf(nearest, 0)
                                                                     : nearest;
}

}  // namespace host

inline int thread_index() { return host::block.current; }
inline unsigned block_index() { return host::block.index; }
inline void wait_for_block() { host::give_way(host::Thread::kAtBlockBarrier); }

inline bool any_lane(bool condition) {
  const auto of = host::exchange({float(condition)});
  for (int lane = 0; lane < 32; ++lane) condition |= *of(lane) != 0;
  return condition;
}

template <class T>
T from_partner(T x, int bits) {
  return same_bits<T>(*host::exchange({same_bits<float>(x)})(thread_index() % 32 ^ bits));
}

inline void* extra_shared_memory() { return host::block.extra_memory.data(); }

inline float fast_exp2(float x) {
  const float y = std::exp2(x);
  return std::fpclassify(y) == FP_SUBNORMAL ? 0 : y;
}

// The layout is that of mma.m16n8k8 for TF32, in NVIDIA's manual of PTX.
inline void multiply_add(float (&sum)[4], const float (&a)[4], const float (&b)[2]) {
  const auto of = host::exchange({a[0], a[1], a[2], a[3], b[0], b[1]});
  const int lane = thread_index() % 32;
  for (int entry = 0; entry < 4; ++entry) {
    const int row = lane / 4 + 8 * (entry / 2), column = 2 * (lane % 4) + entry % 2;
    double terms[9] = {sum[entry]};
    int top = std::ilogb(sum[entry]);
    for (int i = 0; i < 8; ++i) {
      const float left = of(4 * (row % 8) + i % 4)[row / 8 + 2 * (i / 4)];
      const float right = of(4 * column + i % 4)[4 + i / 4];
      terms[i + 1] = double(host::first_11_bits(left)) * host::first_11_bits(right);
      if (std::isnormal(terms[i + 1])) top = max(top, std::ilogb(left) + std::ilogb(right));
    }
    // A model of a tensor core: each term is cut off 25 bits below the largest, and then the sum.
    const double unit = std::ldexp(1.0, std::clamp(top, -300, 300) - 25);
    double total = 0;
    for (double term : terms) total += std::trunc(term / unit) * unit;
    sum[entry] = host::towards_zero(total);
  }
}

template <int kBytes>
void start_copy(void* to, const void* from) {
  const auto address = [](const void* at) { return reinterpret_cast<std::uintptr_t>(at); };
  if ((address(to) | address(from)) % kBytes) std::abort();  // a GPU would fault
  std::memset(to, 0xff, kBytes);
  host::self().copies.push_back({to, from, kBytes});
}

inline void finish_copies() {
  for (const host::Copy& copy : host::self().copies) std::memcpy(copy.to, copy.from, copy.bytes);
  host::self().copies.clear();
}

inline const char* ask_driver() { return nullptr; }

template <class Arguments>
const char* start(void (*kernel)(Arguments), unsigned blocks, int threads, int bytes,
                  int most_bytes, void*, const Arguments& arguments) {
  if (bytes > most_bytes) return "too much shared memory";
  host::block.threads.resize(threads);
  host::block.kernel = [&] { kernel(arguments); };
  for (host::block.index = 0; host::block.index < blocks; ++host::block.index) {
    host::block.extra_memory = std::vector<float4>(bytes / 16, {NAN, NAN, NAN, NAN});
    if (const char* error = host::run_block()) return error;
  }
  return nullptr;
}

}  // namespace mtt::cuda

// All that the kernels ask of an NVIDIA GPU. The tests replace this file, to run them on a CPU.
#pragma once

#include <cuda_runtime.h>

#define MTT_DEVICE __device__ __forceinline__
#define MTT_SELDOM static __device__ __noinline__
#define MTT_UNROLL _Pragma("unroll")
#define MTT_ROLLED _Pragma("unroll 1")

namespace mtt::cuda {

MTT_DEVICE int thread_index() { return threadIdx.x; }
MTT_DEVICE unsigned block_index() { return blockIdx.x; }
MTT_DEVICE void wait_for_block() { __syncthreads(); }

MTT_DEVICE bool any_lane(bool condition) { return __any_sync(~0u, condition); }

// The x of the lane whose number differs from this one's in these bits.
template <class T>
MTT_DEVICE T from_partner(T x, int bits) {
  return __shfl_xor_sync(~0u, x, bits);
}

// The block's shared memory beyond its variables, of the size that `start` was given.
MTT_DEVICE void* extra_shared_memory() {
  extern __shared__ float4 memory[];
  return memory;
}

MTT_DEVICE float fast_exp2(float x) {
  float y;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x));
  return y;
}

// sum += a b on a tensor core, for a warp's matrices a of 16 x 8 and b of 8 x 8. Only the first
// 11 significant bits of a factor count, and the sum is rounded towards zero.
MTT_DEVICE void multiply_add(float (&sum)[4], const float (&a)[4], const float (&b)[2]) {
  const auto bits = [](float x) { return __float_as_uint(x); };
  asm("mma.sync.aligned.m16n8k8.row.col.f32.tf32.tf32.f32 "
      "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
      : "+f"(sum[0]), "+f"(sum[1]), "+f"(sum[2]), "+f"(sum[3])
      : "r"(bits(a[0])), "r"(bits(a[1])), "r"(bits(a[2])), "r"(bits(a[3])),
        "r"(bits(b[0])), "r"(bits(b[1])));
}

// Starts to copy 4 or 16 bytes to shared memory. They are there after `finish_copies`.
template <int kBytes>
MTT_DEVICE void start_copy(void* to, const void* from) {
  const unsigned address = __cvta_generic_to_shared(to);
  asm volatile("cp.async.ca.shared.global [%0], [%1], %2;"
               :: "r"(address), "l"(from), "n"(kBytes) : "memory");
}

MTT_DEVICE void finish_copies() { asm volatile("cp.async.wait_all;" ::: "memory"); }

inline const char* message(cudaError_t error) {
  return error == cudaSuccess ? nullptr : cudaGetErrorString(error);
}

// This fails if the driver is older than the CUDA that mtt was built with. Unlike a launch, it
// takes no memory on any GPU.
inline const char* ask_driver() {
  int count;
  return message(cudaGetDeviceCount(&count));
}

// Launches a kernel, which never needs more than `most_bytes` of extra shared memory.
template <class Arguments>
const char* start(void (*kernel)(Arguments), unsigned blocks, int threads, int bytes,
                  int most_bytes, void* stream, const Arguments& arguments) {
  void* function = reinterpret_cast<void*>(kernel);
  if (bytes) {  // The limit belongs to the function, so calls on other threads must agree on it.
    const auto limit = cudaFuncAttributeMaxDynamicSharedMemorySize;
    if (auto error = cudaFuncSetAttribute(function, limit, most_bytes)) return message(error);
  }
  void* list[] = {const_cast<Arguments*>(&arguments)};
  const auto queue = static_cast<cudaStream_t>(stream);
  return message(cudaLaunchKernel(function, blocks, threads, list, bytes, queue));
}

}  // namespace mtt::cuda

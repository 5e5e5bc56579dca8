// Multiply-adds from registers, in the widest vectors of this CPU: the most that a core can do.

#if defined(__AVX512F__)
enum { kLanes = 16, kChains = 16 };
#elif defined(__AVX__)
enum { kLanes = 8, kChains = 12 };
#else
enum { kLanes = 4, kChains = 24 };
#endif

typedef float Vec __attribute__((vector_size(4 * kLanes)));

volatile float half = 0.5f, sink;

// Returns the number of floating-point operations that it did.
double spin(long steps) {
  Vec factor = {0}, chains[kChains];
  factor += half;
  for (int i = 0; i < kChains; ++i) chains[i] = factor * (float)i;
  for (long step = 0; step < steps; ++step) {
#pragma GCC unroll 24
    for (int i = 0; i < kChains; ++i) chains[i] = chains[i] * factor + factor;
  }
  for (int i = 1; i < kChains; ++i) chains[0] += chains[i];
  for (int lane = 0; lane < kLanes; ++lane) sink = chains[0][lane];
  return 2.0 * kLanes * kChains * steps;
}

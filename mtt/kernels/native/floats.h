// Memory that the tiles can load whole registers from.
#pragma once

#include <algorithm>
#include <memory>

#include "tiles.h"

namespace mtt {

class Floats {
 public:
  // Aligned by hand: for a small head, the allocator's own way costs as much as the arithmetic.
  explicit Floats(Index size) : memory_(new float[size + kMaxLanes - 1]) {}
  operator float*() const {
    const auto place = reinterpret_cast<std::uintptr_t>(memory_.get()) / sizeof(float);
    return memory_.get() + -place % kMaxLanes;
  }

  static Floats zeros(Index size) {
    Floats floats(size);
    std::fill_n(+floats, size, 0.0f);
    return floats;
  }

 private:
  std::unique_ptr<float[]> memory_;
};

}  // namespace mtt

// Memory that the tiles can load whole registers from.
#pragma once

#include <algorithm>
#include <memory>
#include <new>

#include "tiles.h"

namespace mtt {

class Floats {
 public:
  explicit Floats(Index size)
      : data_(static_cast<float*>(::operator new(size * sizeof(float), kAlignment))) {}
  operator float*() const { return data_.get(); }

  static Floats zeros(Index size) {
    Floats floats(size);
    std::fill_n(+floats, size, 0.0f);
    return floats;
  }

 private:
  static constexpr std::align_val_t kAlignment{kMaxLanes * sizeof(float)};
  struct Free {
    void operator()(float* data) const { ::operator delete(data, kAlignment); }
  };
  std::unique_ptr<float, Free> data_;
};

}  // namespace mtt

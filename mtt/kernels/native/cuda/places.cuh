// The distances between the places of a warp's own rows and those of a tile, and their gradient.
//
// Both come from the differences x - y, because |x|^2 - 2 <x, y> + |y|^2 cancels badly on a wide
// measure. The places lie in shared memory, one axis after another, so any number of axes will do.
#pragma once

#include "tiles.cuh"

namespace mtt::cuda {

// A warp owns kOwned rows, and a tile has kCount. In a row of q or k, the place starts at kStart.
template <int kOwned, int kCount, int kStart>
class Places {
  static constexpr int kRows = kOwned / 8;  // of a lane

  struct alignas(4 * kRows) OfQuad {
    float rows[kRows];
  };

  struct Axis {
    OfQuad own[kThreads / 4], gradient[kThreads / 4];
    float tiles[2][kCount];
  };

 public:
  static constexpr int kBytesPerAxis = sizeof(Axis);

  // Other lanes may read these places after the block's next barrier.
  MTT_DEVICE Places(const Warp<kOwned>& warp, Rows<const float> own)
      : axes_(static_cast<Axis*>(extra_shared_memory())), space_(warp.call.space) {
    if (kept() >= kRows) return;
    const int row = warp.first + row_of(kept());
    MTT_ROLLED for (int a = 0; a < space_; ++a) {
      axes_[a].own[quad()].rows[kept()] = row < own.count ? own[row][kStart + a] : 0;
      axes_[a].gradient[quad()].rows[kept()] = 0;
    }
  }

  // Starts to copy the places of the rows from `first` on.
  MTT_DEVICE void fetch(int turn, Rows<const float> others, int first) const {
    const int row = thread_index() % kCount;
    const float* place = others.or_last(first + row) + kStart;
    MTT_ROLLED for (int a = thread_index() / kCount; a < space_; a += kThreads / kCount) {
      start_copy<4>(&axes_[a].tiles[turn][row], place + a);
    }
  }

  MTT_DEVICE void subtract_squares(Matrix<kOwned, kStep>& logits, Step step) const {
    MTT_ROLLED for (int a = 0; a < space_; ++a) {
      const auto difference = differences(axes_[a], step);
      logits.for_each([&](int r, int c) {
        logits[r][c] = fmaf(-difference[r][c], difference[r][c], logits[r][c]);
      });
    }
  }

  // Adds the terms of this step to the gradient of the own places, given that of the logits.
  MTT_DEVICE void pull_back(const Matrix<kOwned, kStep>& ds, Step step) const {
    MTT_ROLLED for (int a = 0; a < space_; ++a) {
      const auto difference = differences(axes_[a], step);
      float sums[kRows] = {};
      ds.for_each([&](int r, int c) { sums[r] = fmaf(ds[r][c], difference[r][c], sums[r]); });
      const float total = dealt_row_sums(sums);
      if (kept() < kRows) axes_[a].gradient[quad()].rows[kept()] -= 2 * total;
    }
  }

  MTT_DEVICE void store_gradient(const Warp<kOwned>& warp, Rows<float> own) const {
    const int row = warp.first + row_of(kept());
    if (kept() >= kRows || row >= own.count) return;
    MTT_ROLLED for (int a = 0; a < warp.call.key_dim - kStart; ++a) {
      own[row][kStart + a] = a < space_ ? axes_[a].gradient[quad()].rows[kept()] : 0;
    }
  }

 private:
  MTT_DEVICE static int quad() { return thread_index() / 4; }

  // Each lane of a quad keeps the place and the gradient of one of the quad's rows.
  MTT_DEVICE static int kept() { return lane() % 4; }

  MTT_DEVICE static Matrix<kOwned, kStep> differences(const Axis& axis, Step step) {
    const OfQuad own = axis.own[quad()];
    const float* others = axis.tiles[step.turn] + step.offset;
    Matrix<kOwned, kStep> difference;
    difference.for_each([&](int r, int c) {
      difference[r][c] = own.rows[r] - of_column(others, c);
    });
    return difference;
  }

  Axis* axes_;
  int space_;
};

}  // namespace mtt::cuda

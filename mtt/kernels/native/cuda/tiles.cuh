// How the rows of one head reach a warp.
//
// In each pass a warp owns a few rows of one side, queries or keys, and holds them in registers.
// The rows of the other side stream by in tiles, which the warps of a block share.
#pragma once

#include "matrix.cuh"

namespace mtt::cuda {

constexpr int kThreads = 4 * kLanes;  // of a block
constexpr int kStep = kLanes;         // the rows of a tile that a warp takes at once

// Where those rows are: in which of the two tiles that take turns, and how far down.
struct Step {
  int turn, offset;
};

// One head's rows.
template <class T>
struct Rows {
  T* data;
  int stride, count;

  MTT_DEVICE T* operator[](int row) const { return data + Index(row) * stride; }

  // A tile's rows past the end repeat the last one, and the passes give them no attention.
  MTT_DEVICE T* or_last(int row) const { return (*this)[min(row, count - 1)]; }
};

// Few arrays are broadcast, so this stays out of the kernels' own code.
MTT_SELDOM unsigned own_index(const Call& call, unsigned example, unsigned broadcast) {
  return call.batch.own_index(example, broadcast);
}

// The head that this block works on, and the first of the kOwned rows that this warp owns.
template <int kOwned>
struct Warp {
  static constexpr int kPerBlock = kOwned * kThreads / kLanes;

  static Index blocks(const Call& call, int rows) {
    return call.batch.examples * call.heads * ((rows + kPerBlock - 1) / kPerBlock);
  }

  const Call& call;
  unsigned example, head;
  int first;

  MTT_DEVICE Warp(const Call& call, int rows) : call(call) {
    const unsigned per_head = (rows + kPerBlock - 1) / kPerBlock;
    head = block_index() / per_head % call.heads;
    example = block_index() / per_head / call.heads;
    first = block_index() % per_head * kPerBlock + thread_index() / kLanes * kOwned;
  }

  // Of an array of shape (*batch, count, heads, width).
  template <class T>
  MTT_DEVICE Rows<T> of_head(const Batched<T>& array, int count, int width = 1) const {
    return {start_of(array) + head * width, call.heads * width, count};
  }

  // Of an array of shape (*batch, count).
  template <class T>
  MTT_DEVICE Rows<T> of_example(const Batched<T>& array, int count) const {
    return {start_of(array), 1, count};
  }

  // The first kColumns of this warp's rows.
  template <int kColumns>
  MTT_DEVICE Matrix<kOwned, kColumns> load(Rows<const float> rows) const {
    Matrix<kOwned, kColumns> own;
    own.for_each([&](int r, int c) {
      if (first + row_of(r) < rows.count) own[r][c] = rows[first + row_of(r)][column_of(c)];
    });
    return own;
  }

  // The entry of this lane's r-th row, or `beyond` if that is past the end or the array is absent.
  template <class T>
  MTT_DEVICE T load(Rows<const T> rows, int r, T beyond) const {
    return rows.data && first + row_of(r) < rows.count ? *rows[first + row_of(r)] : beyond;
  }

  template <int kWidth>
  MTT_DEVICE void store(const Matrix<kOwned, kWidth>& own, Rows<float> rows) const {
    own.for_each([&](int r, int c) {
      if (first + row_of(r) < rows.count) rows[first + row_of(r)][column_of(c)] = own[r][c];
    });
  }

  MTT_DEVICE void store(float x, int r, Rows<float> rows) const {
    if (lane() % 4 == 0 && first + row_of(r) < rows.count) *rows[first + row_of(r)] = x;
  }

 private:
  template <class T>
  MTT_DEVICE T* start_of(const Batched<T>& array) const {
    const unsigned index = array.broadcast ? own_index(call, example, array.broadcast) : example;
    return array.data + index * array.size;
  }
};

// The first kWidth entries of kCount rows, in shared memory.
template <int kCount, int kWidth>
class Tile {
 public:
  // Starts to copy the rows from `first` on.
  MTT_DEVICE void fetch(Rows<const float> rows, int first) {
    constexpr int kPieces = kCount * kWidth / 4;  // of 16 bytes
    MTT_UNROLL for (int round = 0; round < kPieces; round += kThreads) {
      const unsigned piece = round + thread_index();
      if (round + kThreads > kPieces && piece >= kPieces) break;
      const int row = piece / (kWidth / 4), column = piece % (kWidth / 4) * 4;
      start_copy<16>(&entries_[slot(row)][column], rows.or_last(first + row) + column);
    }
  }

  // start(r, c) plus the inner products of a's rows with those of the step at `offset`.
  template <bool kPrecise, Order kOrder = Order::kForward, int kRows, class Start>
  MTT_DEVICE auto dots(const Matrix<kRows, kWidth>& a, int offset, Start start) const {
    const auto transposed = [&](int i, int row) {
      const float* pair = &entries_[offset + row / 8 * 8 + slot(lane() / 4)][column_of(2 * i)];
      return *reinterpret_cast<const float2*>(pair);
    };
    return product<kPrecise, kStep, kOrder>(a, transposed, start);
  }

  // The sums of the rows of the step at `offset`, with each row of p as their factors.
  template <bool kPrecise, int kRows>
  MTT_DEVICE auto sums(const Matrix<kRows, kStep>& p, int offset) const {
    const auto rows = [&](int i, int column) {
      const auto* eight = &entries_[offset + 8 * i];
      return float2{eight[slot(column_of(0))][column], eight[slot(column_of(1))][column]};
    };
    const auto zero = [](int, int) { return kPrecise ? -0.0f : 0.0f; };  // which costs nothing
    return product<kPrecise, kWidth, Order::kForward>(p, rows, zero);
  }

 private:
  // With this padding and this order of the rows, no two lanes of either product read one bank.
  static constexpr int kStride = kWidth % 16 == 8 ? kWidth : kWidth + 8;
  MTT_DEVICE static int slot(int row) { return row ^ (row >> 2 & 1); }

  alignas(16) float entries_[kCount][kStride];
};

// One number for each row of a tile.
template <int kCount, class T>
struct Column {
  alignas(8) T entries[kCount];

  MTT_DEVICE T operator[](int row) const { return entries[row]; }

  MTT_DEVICE void fetch(Rows<const T> rows, int first, T beyond) {
    static_assert(kCount <= kThreads);
    const int row = thread_index();
    if (row >= kCount || !rows.data) return;
    if (first + row < rows.count) {
      start_copy<4>(&entries[row], rows[first + row]);
    } else {
      entries[row] = beyond;
    }
  }
};

// Calls use(step) for each kStep of `count` rows, while fetch(turn, first) gets the next tile.
template <int kCount, class Fetch, class Use>
MTT_DEVICE void stream(int count, Fetch fetch, Use use) {
  fetch(0, 0);
  for (int first = 0, turn = 0; first < count; first += kCount, turn ^= 1) {
    finish_copies();
    wait_for_block();  // this tile has arrived, and every warp is done with the other
    if (first + kCount < count) fetch(turn ^ 1, first + kCount);
    MTT_ROLLED for (int offset = 0; offset < kCount; offset += kStep) {
      if (first + offset < count) use(Step{turn, offset});
    }
  }
}

}  // namespace mtt::cuda

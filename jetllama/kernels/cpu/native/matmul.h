// out = x @ weight.T. A row's result never depends on the other rows or on the thread count.
//
// Weights are words [panel][block][line][kPanel channels]. A block covers kBlock columns, and in
// a blockwise format ends with one more line: each channel's scale, and any offset. A panel
// ends with a line of float32 scales.
#pragma once

#include <type_traits>

#include "activations.h"
#include "thread_pool.h"

namespace jetllama {

struct Matmul {
  const float* x;  // [rows, columns]
  const uint32_t* words;
  float* out;  // [rows, channels]
  int64_t rows, columns, channels;
  Format format;
  // Against integer weights, x keeps at least this many bytes of precision, 1 or 2. 0 keeps floats.
  int64_t terms;
  const int32_t* row_ids = nullptr;  // If set, only these `rows` rows of x and out are used.

  int64_t row_at(int64_t index) const { return row_ids ? row_ids[index] : index; }
};

namespace matmul_detail {

constexpr int64_t kActivationBytes = 384 << 10;  // The part of x kept in L2 as panels stream by.
constexpr int64_t kItemBytes = 16 << 10;         // The least weight bytes in a thread's work item.
constexpr int64_t kPrefetchDistance = 4 << 10;   // In bytes, over all the panels that a tile spans.
constexpr int64_t kItemsPerThread = 3;           // The fewest at which wide tiles are used.

// A tile of few rows has the registers to span more channels, and so reads its panel in order.
constexpr int tile_vectors(int64_t rows) { return rows <= 2 ? std::min(4, kPanelVectors) : kMatmulVectors; }
static_assert(kMatmulVectors * kLanes % Float16::kRun == 0, "a tile must start at a run of float16");

template <class W, class Block, int R, int V>
__attribute__((noinline)) void tile(const Matmul& m, const Block* x, Lines w, int64_t row,
                                    int64_t channel, Prefetcher& shared) {
  Floats sums[R][V] = {};
  Prefetcher ahead = shared;
  const int64_t blocks = ceil_div(m.columns, kBlock);
  Block::template multiply_rows<W, R, V>(x, w, blocks, sums, ahead);
  shared = ahead;
  w.first += blocks * kBlockWords<W>;
  UNROLL for (int v = 0; v < V; ++v) {
    const int64_t at = channel + v * kLanes;
    if (at >= m.channels) break;
    const Floats scales = (Floats)w.at(0, v);
    UNROLL for (int r = 0; r < R; ++r) {
      store_first(m.out + m.row_at(row + r) * m.channels + at, sums[r][v] * scales, m.channels - at);
    }
  }
}

// One matmul, cut into items that threads share: a band of rows by a run of panels.
template <class W, class Block>
class Product {
 public:
  static int64_t blocks_of_x(const Matmul& m) {
    return ceil_div(m.rows, kRows) * ceil_div(m.columns, kBlock) * kRows;
  }

  static int64_t panel_words(const Matmul& m) {
    return ceil_div(m.columns, kBlock) * kBlockWords<W> + kPanel;
  }

  // `x` has room for `blocks_of_x`, laid out as [group][block][row of the group].
  Product(const Matmul& m, Block* x)
      : m_(m),
        x_(x),
        blocks_(ceil_div(m.columns, kBlock)),
        groups_(ceil_div(m.rows, kRows)),
        panels_(ceil_div(m.channels, kPanel)),
        panel_bytes_(panel_words(m) * 4),
        wide_(kUsesWideTile && m.rows == 1 &&
              panels_ >= kWidePanels * kItemsPerThread * ThreadPool::requested_threads),
        item_panels_(wide_ ? kWidePanels : ceil_div(kItemBytes, panel_bytes_)),
        band_items_(ceil_div(panels_, item_panels_)),
        bands_(std::min(groups_, ceil_div(blocks_of_x(m) * sizeof(Block), kActivationBytes))) {}

  int64_t items() const { return bands_ * band_items_; }

  void fill_row(int64_t row) const {
    Block* first = x_ + row / kRows * blocks_ * kRows + row % kRows;
    Block::fill_row(m_.x + m_.row_at(row) * m_.columns, m_.columns, first);
  }

  void multiply(int64_t item) const {
    const int64_t band = item / band_items_, first = item % band_items_ * item_panels_;
    const int64_t end = std::min(panels_, first + item_panels_);
    if constexpr (kUsesWideTile) {
      if (wide_ && end - first == kWidePanels) return multiply_wide(first);
    }
    for (int64_t panel = first; panel < end; ++panel) multiply_band(band, panel);
  }

 private:
  // A single row is bound by memory, which is faster when several panels are read at once. The
  // exception is narrow weights that are converted to floats, where it is bound by arithmetic.
  static constexpr bool kUsesWideTile =
      kWidePanels > 1 && !(W::kPerWord > 2 && std::is_same_v<Block, FloatBlock>);

  Lines lines(int64_t panel, int lane) const {
    return {m_.words + panel * panel_bytes_ / 4 + lane, panel_bytes_ / 4};
  }

  void multiply_wide(int64_t panel) const {
    const Lines w = lines(panel, 0);
    Prefetcher ahead{reinterpret_cast<uintptr_t>(w.first) + kPrefetchDistance / kWidePanels,
                     hardware_prefetch_suffices() ? 0 : kBlockWords<W> * 4};
    tile<W, Block, 1, kWidePanels * kPanelVectors>(m_, x_, w, 0, panel * kPanel, ahead);
  }

  void multiply_band(int64_t band, int64_t panel) const {
    const int64_t first = groups_ * band / bands_, last = groups_ * (band + 1) / bands_;
    const int64_t sweeps = (last - first) * kPanelVectors / tile_vectors(m_.rows);
    // One sweep fetches just ahead of itself; several share the fetching of the next panel.
    const uintptr_t start = reinterpret_cast<uintptr_t>(lines(panel, 0).first);
    Prefetcher ahead{start + (sweeps == 1 ? kPrefetchDistance : panel_bytes_),
                     ceil_div(kBlockWords<W> * 4, sweeps)};
    for (int64_t group = first; group < last; ++group) {
      with_constant<kRows>(std::min<int64_t>(kRows, m_.rows - group * kRows), [&](auto rows) {
        constexpr int kVectors = tile_vectors(rows());
        for (int lane = 0; lane < kPanel; lane += kVectors * kLanes) {
          tile<W, Block, rows(), kVectors>(m_, x_ + group * blocks_ * kRows, lines(panel, lane),
                                           group * kRows, panel * kPanel + lane, ahead);
        }
      });
    }
  }

  Matmul m_;
  Block* x_;
  int64_t blocks_, groups_, panels_, panel_bytes_;
  bool wide_;
  int64_t item_panels_, band_items_, bands_;
};

// Calls `body` with the types of the weights and of the blocks of x that they multiply.
template <class Body>
void with_types(const Matmul& m, Body body) {
  with_format(m.format, [&](auto format) {
    using W = decltype(format);
    if constexpr (W::kInteger && W::kPerWord == 4 && !kHasInt8Dot) {
      if (m.terms > 0) return body(format, Int16Block{});
    } else if constexpr (W::kInteger) {
      if (m.terms == 1) return body(format, Int8Block{});
      if (m.terms == 2) return body(format, TwoTermInt8Block{});
    }
    body(format, FloatBlock{});
  });
}

inline bool all_zero(const float* x, int64_t count) {
  uint32_t bits = 0;
  for (int64_t i = 0; i < count; ++i) bits |= load<uint32_t>(x + i);
  return bits << 1 == 0;
}

}  // namespace matmul_detail

inline void matmul(Matmul m) {
  using namespace matmul_detail;
  // A batch is padded with rows of zeros, which cost no arithmetic.
  while (m.rows > 0 && all_zero(m.x + (m.rows - 1) * m.columns, m.columns)) {
    std::fill_n(m.out + --m.rows * m.channels, m.channels, 0.0f);
  }
  with_types(m, [&](auto format, auto block) {
    using Block = decltype(block);
    using TypedProduct = Product<decltype(format), Block>;
    const TypedProduct product(m, scratch<Block>(TypedProduct::blocks_of_x(m)));
    parallel_rows(m.rows, [&](int64_t row) { product.fill_row(row); });
    parallel_for(product.items(), [&](int64_t item) { product.multiply(item); });
  });
}

}  // namespace jetllama

// out = activation(x) @ weight.T + bias.
// A row's result never depends on the other rows or on the thread count.
//
// x is first converted to blocks of kBlock columns, of a type that suits the weights' format W:
//   kTileRows      the rows of a register tile, which is also how far apart a row's blocks lie;
//   fill_row       converts a row;
//   multiply_rows  adds to a tile the products of R rows with V vectors of channels;
//   Wide, widen    the format of weights that needs no unpacking, and a block's conversion to it.
#pragma once

#include <type_traits>

#include "byte_blocks.h"
#include "float_blocks.h"
#include "rowwise.h"
#include "short_blocks.h"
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
  Activation activation = Activation::kNone;  // Its result never leaves the cache.
  bool gated = false;                         // If set, x is twice as wide: gates, and then values.
  const float* bias = nullptr;                // [channels]
  const int32_t* row_ids = nullptr;  // If set, only these `rows` rows of x and out are used.

  int64_t x_width() const { return gated ? 2 * columns : columns; }
  const float* x_row(int64_t index) const { return x + row_at(index) * x_width(); }
  float* out_row(int64_t index) const { return out + row_at(index) * channels; }
  int64_t row_at(int64_t index) const { return row_ids ? row_ids[index] : index; }
};

namespace matmul_detail {

constexpr int64_t kActivationBytes = 384 << 10;  // The part of x kept in L2 as panels stream by.
constexpr int64_t kSlabBytes = 4 << 10;          // How much of a row that part has, if x is larger.
constexpr int64_t kItemBytes = 16 << 10;         // The least weight bytes in a thread's work item.
constexpr int64_t kPrefetchDistance = 4 << 10;   // In bytes, over all the panels that a tile spans.
constexpr int64_t kItemsPerThread = 3;           // The fewest at which wide tiles are used.
constexpr int64_t kGroupsToWiden = 4;            // The fewest that repay widening a panel for them.

// A tile of few rows has the registers to span more channels, and so reads its panel in order.
constexpr int tile_vectors(int64_t rows) { return rows <= 2 ? std::min(4, kPanelVectors) : kMatmulVectors; }
static_assert(kMatmulVectors * kLanes % Float16::kRun == 0, "a tile must start at a run of float16");

// A run of a panel's blocks. Between one slab and the next, the sums wait in `out`.
struct Slab {
  int64_t first, count;
  bool is_last;
};

// Where a tile's rows go. A tile that overhangs the last channel goes through `spare` on its way.
class TileOutput {
 public:
  __attribute__((noinline)) TileOutput(const Matmul& m, int64_t row, int64_t channel, int rows, int width)
      : rows_(rows), kept_(std::clamp<int64_t>(m.channels - channel, 0, width)), overhangs_(kept_ < width) {
    for (int r = 0; r < rows; ++r) {
      at_[r] = out_[r] = m.out_row(row + r) + std::min(channel, m.channels);
      // The stores come last, and would otherwise all wait for their lines at once.
      for (int i = 0; i < kept_; i += kCacheLine / sizeof(float)) __builtin_prefetch(out_[r] + i, 1);
      if (!overhangs_) continue;
      at_[r] = spare_ + r * width;
      std::fill(std::copy_n(out_[r], kept_, at_[r]), at_[r] + width, 0.0f);
    }
  }

  __attribute__((noinline)) ~TileOutput() {
    for (int r = 0; overhangs_ && r < rows_; ++r) std::copy_n(at_[r], kept_, out_[r]);
  }

  INLINE float* at(int r, int v) const { return at_[r] + v * kLanes; }

 private:
  int rows_, kept_;
  bool overhangs_;
  float *at_[kFloatRows], *out_[kFloatRows];
  mutable float spare_[kFloatRows * kPanel];
};

// `scales` is the line that ends the panel, at the tile's first channel.
template <class W, class Block, int R, int V>
__attribute__((noinline)) void tile(const Matmul& m, const Block* x, Lines w, Lines scales, Slab slab,
                                    int64_t row, int64_t channel, Prefetcher& shared) {
  static_assert(R <= kFloatRows && R * V * kLanes <= kFloatRows * kPanel, "TileOutput must hold the tile");
  const TileOutput out(m, row, channel, R, V * kLanes);
  Floats sums[R][V] = {};
  if (slab.first > 0) {
    UNROLL for (int r = 0; r < R; ++r) {
      UNROLL for (int v = 0; v < V; ++v) sums[r][v] = load<Floats>(out.at(r, v));
    }
  }
  Prefetcher ahead = shared;
  Block::template multiply_rows<W, R, V>(x, w, slab.count, sums, ahead);
  shared = ahead;
  UNROLL for (int v = 0; v < V; ++v) {
    const Floats scale = slab.is_last ? (Floats)scales.at(0, v) : splat(1.0f);
    const int64_t at = std::min(channel + v * kLanes, m.channels);
    const Floats bias = slab.is_last && m.bias ? load_first(m.bias + at, m.channels - at) : Floats{};
    UNROLL for (int r = 0; r < R; ++r) store(out.at(r, v), sums[r][v] * scale + bias);
  }
}

// One matmul, cut into items that threads share: a band of rows by a run of panels. A band is made
// of groups, each a tile's rows. An item takes its slabs in order.
template <class W, class Block>
class Product {
  static constexpr int kTileRows = Block::kTileRows;
  using Wide = typename Block::template Wide<W>;

 public:
  static int64_t blocks_of_x(const Matmul& m) {
    return ceil_div(m.rows, kTileRows) * ceil_div(m.columns, kBlock) * kTileRows;
  }

  static int64_t panel_words(const Matmul& m) {
    return (ceil_div(ceil_div(m.columns, kBlock) * kBlockWords<W>, kPanel) + 1) * kPanel;
  }

  // `x` has room for `blocks_of_x`, laid out as [group][block][row of the group].
  Product(const Matmul& m, Block* x)
      : m_(m),
        x_(x),
        blocks_(ceil_div(m.columns, kBlock)),
        groups_(ceil_div(m.rows, kTileRows)),
        panels_(ceil_div(m.channels, kPanel)),
        panel_bytes_(panel_words(m) * 4),
        slab_blocks_(bands_for(blocks_) > 1 ? std::min(blocks_, slab_blocks()) : blocks_),
        spans_panels_(kSpansPanels && m.rows == 1 &&
                      panels_ >= kWidePanels * kItemsPerThread * ThreadPool::requested_threads),
        item_panels_(spans_panels_ ? kWidePanels : ceil_div(kItemBytes, panel_bytes_)),
        band_items_(ceil_div(panels_, item_panels_)),
        bands_(bands_for(slab_blocks_)) {}

  int64_t groups() const { return groups_; }
  int64_t slabs() const { return ceil_div(blocks_, slab_blocks_); }
  int64_t items() const { return bands_ * band_items_; }

  void fill(int64_t group) const {
    for (int64_t row = first_row(group); row < first_row(group + 1); ++row) {
      Block* first = x_ + group * blocks_ * kTileRows + row - first_row(group);
      const float* x = m_.x_row(row);
      if (m_.activation != Activation::kNone) {
        float* hidden = scratch<float>(m_.columns);
        activate_row(m_.activation, m_.gated, x, hidden, m_.columns);
        x = hidden;
      }
      Block::template fill_row<W>(x, m_.columns, first);
    }
  }

  void multiply(int64_t slab_index, int64_t item) const {
    const int64_t from = slab_index * slab_blocks_, to = std::min(blocks_, from + slab_blocks_);
    const Slab slab{from, to - from, to == blocks_};
    const int64_t band = item / band_items_, first = item % band_items_ * item_panels_;
    const int64_t end = std::min(panels_, first + item_panels_);
    if constexpr (kSpansPanels) {
      if (spans_panels_ && end - first == kWidePanels) return multiply_one_row(slab, first);
    }
    for (int64_t panel = first; panel < end; ++panel) multiply_band(slab, band, panel);
  }

 private:
  // A single row is bound by memory, which is faster when several panels are read at once. The
  // exception is narrow weights that are converted to floats, where it is bound by arithmetic.
  static constexpr bool kSpansPanels =
      kWidePanels > 1 && !(W::kValueLines < 16 && std::is_same_v<Block, FloatBlock>);

  // The most rows of a tile that unpacks its own weights. Float activations seldom meet integer
  // weights, and those tiles would double the time to compile.
  static constexpr int kPackedRows = W::kInteger && std::is_same_v<Block, FloatBlock> ? 2 : kTileRows;

  // A slab has whole runs of ShortBlock, so that slabs do not change the result.
  static int64_t slab_blocks() { return kSlabBytes / sizeof(Block) / ShortBlock::kRun * ShortBlock::kRun; }

  int64_t bands_for(int64_t blocks) const {
    return std::min(groups_, ceil_div(groups_ * kTileRows * blocks * sizeof(Block), kActivationBytes));
  }

  // Groups are as even as can be, since a tile of few rows leaves the processor waiting.
  int64_t first_row(int64_t group) const { return m_.rows * group / groups_; }

  Lines lines(int64_t panel, int64_t block) const {
    return {m_.words + panel * panel_bytes_ / 4 + block * kBlockWords<W>, panel_bytes_ / 4};
  }

  Lines last_line(int64_t panel) const { return {lines(panel + 1, 0).first - kPanel, panel_bytes_ / 4}; }

  void multiply_one_row(Slab slab, int64_t panel) const {
    const Lines w = lines(panel, 0);
    Prefetcher ahead{reinterpret_cast<uintptr_t>(w.first) + kPrefetchDistance / kWidePanels,
                     hardware_prefetch_suffices() ? 0 : kBlockWords<W> * 4};
    tile<W, Block, 1, kWidePanels * kPanelVectors>(m_, x_, w, last_line(panel), slab, 0, panel * kPanel, ahead);
  }

  void multiply_band(Slab slab, int64_t band, int64_t panel) const {
    const int64_t first = groups_ * band / bands_, last = groups_ * (band + 1) / bands_;
    const int64_t sweeps = (last - first) * kPanelVectors / tile_vectors(m_.rows);
    const Lines w = lines(panel, slab.first);
    // One sweep fetches just ahead of itself; several share the fetching of the next panel.
    Prefetcher ahead{reinterpret_cast<uintptr_t>(w.first) + (sweeps == 1 ? kPrefetchDistance : panel_bytes_),
                     ceil_div(kBlockWords<W> * 4, sweeps)};
    if constexpr (!std::is_same_v<Wide, W>) {
      if (last - first >= kGroupsToWiden || ceil_div(m_.rows, groups_) > kPackedRows) {
        return multiply_groups<Wide, kTileRows>(slab, first, last, panel, widen(w, slab.count), ahead);
      }
    }
    multiply_groups<W, kPackedRows>(slab, first, last, panel, w, ahead);
  }

  static Lines widen(Lines w, int64_t blocks) {
    uint32_t* const wide = scratch<uint32_t>(blocks * kBlockWords<Wide>);
    for (int64_t block = 0; block < blocks; ++block, w.first += kBlockWords<W>) {
      UNROLL for (int v = 0; v < kPanelVectors; ++v) {
        Block::template widen<W>(w, v, wide + block * kBlockWords<Wide> + v * kLanes);
      }
    }
    return {wide, 0};
  }

  template <class Weights, int MostRows>
  void multiply_groups(Slab slab, int64_t first, int64_t last, int64_t panel, Lines w, Prefetcher ahead) const {
    const Lines scales = last_line(panel);
    for (int64_t group = first; group < last; ++group) {
      const Block* x = x_ + (group * blocks_ + slab.first) * kTileRows;
      const int64_t row = first_row(group);
      with_constant<MostRows>(first_row(group + 1) - row, [&](auto rows) {
        constexpr int kVectors = tile_vectors(rows());
        for (int lane = 0; lane < kPanel; lane += kVectors * kLanes) {
          tile<Weights, Block, rows(), kVectors>(m_, x, w.from(lane), scales.from(lane), slab, row,
                                                 panel * kPanel + lane, ahead);
        }
      });
    }
  }

  Matmul m_;
  Block* x_;
  int64_t blocks_, groups_, panels_, panel_bytes_, slab_blocks_;
  bool spans_panels_;
  int64_t item_panels_, band_items_, bands_;
};

// Calls `body` with the types of the weights and of the blocks of x that they multiply.
template <class Body>
void with_types(const Matmul& m, Body body) {
  with_format(m.format, [&](auto format) {
    using W = decltype(format);
    if constexpr (W::kInteger) {
      if constexpr (byte_run(W::kLargest) == 0) {
        if (m.terms > 0) return body(format, ShortBlock{});
      } else {
        if (m.terms == 1) return body(format, ByteBlock<1>{});
        if (m.terms == 2) return body(format, ByteBlock<2>{});
      }
    }
    body(format, FloatBlock{});
  });
}

template <class W, class Block>
void multiply_as(const Matmul& m) {
  const Product<W, Block> product(m, scratch<Block>(Product<W, Block>::blocks_of_x(m)));
  parallel_for(product.groups(), [&](int64_t group) { product.fill(group); });
  for (int64_t slab = 0; slab < product.slabs(); ++slab) {
    parallel_for(product.items(), [&](int64_t item) { product.multiply(slab, item); });
  }
}

inline bool all_zero(const float* x, int64_t count) {
  uint32_t bits = 0;
  for (int64_t i = 0; i < count; ++i) bits |= load<uint32_t>(x + i);
  return bits << 1 == 0;
}

}  // namespace matmul_detail

inline void matmul(Matmul m) {
  using namespace matmul_detail;
  // The rows that pad a batch are all alike, so at most one is multiplied. Most models leave them zero.
  const int64_t all_rows = m.rows;
  while (m.rows > 1 && !std::memcmp(m.x_row(m.rows - 1), m.x_row(m.rows - 2), m.x_width() * sizeof(float))) {
    --m.rows;
  }
  const int64_t distinct_rows = m.rows;
  if (m.rows > 0 && all_zero(m.x_row(m.rows - 1), m.x_width())) {
    float* const out = m.out_row(--m.rows);
    m.bias ? std::copy_n(m.bias, m.channels, out) : std::fill_n(out, m.channels, 0.0f);
  }
  with_types(m, [&](auto format, auto block) { multiply_as<decltype(format), decltype(block)>(m); });
  for (int64_t row = distinct_rows; row < all_rows; ++row) {
    std::copy_n(m.out_row(distinct_rows - 1), m.channels, m.out_row(row));
  }
}

}  // namespace jetllama

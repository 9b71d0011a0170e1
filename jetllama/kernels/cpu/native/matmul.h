// out = x @ weight.T. A row's result never depends on the other rows or on the thread count.
//
// Weights are words [panel][block][line][kPanel channels]. A block covers kBlock columns, and in
// a blockwise format ends with one more line: each channel's scale, and any offset. A panel
// ends with a line of float32 scales.
#pragma once

#include "formats.h"
#include "thread_pool.h"

namespace jetllama {

constexpr int kPanel = 32, kBlock = 32;

struct Matmul {
  const float* x;  // [rows, columns]
  const uint32_t* words;
  float* out;  // [rows, channels]
  int64_t rows, columns, channels;
  Format format;
  int64_t terms;  // Against integer weights, x becomes a sum of 1 or 2 int8 terms; 0 keeps floats.
  const int32_t* chosen = nullptr;  // If set, only these `rows` rows of x and out are used.

  int64_t row_at(int64_t place) const { return chosen ? chosen[place] : place; }
};

namespace matmul_detail {

constexpr int kVectors = kMatmulVectors;
constexpr int64_t kActivationBytes = 384 << 10;  // Of x, kept in L2 while the panels stream by.
constexpr int64_t kItemBytes = 16 << 10;         // Of weights, at least, for one hand-off.
constexpr int64_t kLookAhead = 4 << 10;

template <class W>
constexpr int kBlockWords = (kBlock / W::kPerWord + W::kBlockwise) * kPanel;

struct FloatBlock {
  float values[kBlock];

  INLINE void fill(const float* x, int64_t count) {
    UNROLL for (int i = 0; i < kBlock; i += kLanes) {
      store(values + i, load_first(x + std::min<int64_t>(i, count), count - i));
    }
  }

  template <class W, int R>
  static INLINE void multiply(const FloatBlock* x, const uint32_t* w, Floats (&sums)[R][kVectors]) {
    constexpr int kLines = kBlock / W::kPerWord;
    _Pragma("GCC unroll 2") for (int line = 0; line < kLines; ++line) {
      UNROLL for (int i = 0; i < W::kPerWord; ++i) {
        UNROLL for (int v = 0; v < kVectors; ++v) {
          Floats weight = W::value(load<Words>(w + line * kPanel + v * kLanes), i);
          if constexpr (W::kBlockwise) {
            Words pair = load<Words>(w + kLines * kPanel + v * kLanes);
            weight = weight * W::scale(pair) + W::offset(pair);
          }
          UNROLL for (int r = 0; r < R; ++r) {
            sums[r][v] += weight * x[r].values[line * W::kPerWord + i];
          }
        }
      }
    }
  }
};

// Llama's activations have outlier channels, so each block of a row has its own scale.
struct ByteBlock {
  int8_t values[kBlock];
  float scale;
  float total;       // Of the rounded values, times scale: what a weight's offset multiplies.
  int32_t unbiased;  // The starting sum that cancels kDotBias.

  INLINE void fill(const float* x, int64_t count) {
    Floats parts[kBlock / kLanes], peaks{};
    UNROLL for (int i = 0; i < kBlock; i += kLanes) {
      parts[i / kLanes] = load_first(x + std::min<int64_t>(i, count), count - i);
      peaks = max(peaks, magnitude(parts[i / kLanes]));
    }
    scale = max_lane(peaks) * (1.0f / 127);
    const float inverse = scale > 1e-30f ? 1 / scale : 0;
    Floats sums{};
    UNROLL for (int i = 0; i < kBlock; i += kLanes) {
      Ints rounded = nearest(parts[i / kLanes] * inverse);
      narrow(values + i, rounded);
      sums += to_floats(rounded);
    }
    const float sum = sum_lanes(sums);
    total = sum * scale;
    unbiased = std::abs(sum) <= 127 * kBlock ? -kDotBias * int32_t(sum) : 0;
    if (std::abs(sum) > 127 * kBlock) scale = total = __builtin_nanf("");  // x held a NaN.
  }

  template <class W, int R, int Stride = 1>
  static INLINE void multiply(const ByteBlock* x, const uint32_t* w, Floats (&sums)[R][kVectors]) {
    constexpr bool kNibbles = W::kPerWord == 8;
    Ints dots[R][kVectors];
    UNROLL for (int r = 0; r < R; ++r) {
      UNROLL for (int v = 0; v < kVectors; ++v) dots[r][v] = splat(kNibbles ? 0 : x[r * Stride].unbiased);
    }
    UNROLL for (int quad = 0; quad < kBlock / 4; ++quad) {
      UNROLL for (int r = 0; r < R; ++r) {
        const Ints four = splat(load<int32_t>(x[r * Stride].values + 4 * quad));
        UNROLL for (int v = 0; v < kVectors; ++v) {
          Words bytes = load<Words>(w + (kNibbles ? quad / 2 : quad) * kPanel + v * kLanes);
          dots[r][v] = kNibbles ? dot_nibbles(dots[r][v], bytes >> quad % 2 * 4 & 0x0f0f0f0fu, four)
                                : dot_bytes(dots[r][v], bytes, four);
        }
      }
    }
    UNROLL for (int r = 0; r < R; ++r) {
      UNROLL for (int v = 0; v < kVectors; ++v) {
        Floats dot = to_floats(dots[r][v]);
        if constexpr (W::kBlockwise) {
          Words pair = load<Words>(w + kBlock / W::kPerWord * kPanel + v * kLanes);
          dot *= W::scale(pair);
          if constexpr (kNibbles) sums[r][v] += W::offset(pair) * x[r * Stride].total;
        }
        sums[r][v] += dot * x[r * Stride].scale;
      }
    }
  }
};

// A ByteBlock, and another for what its rounding lost.
struct FineBlock {
  ByteBlock terms[2];

  INLINE void fill(const float* x, int64_t count) {
    float lost[kBlock];
    terms[0].fill(x, count);
    count = std::min<int64_t>(count, kBlock);
    for (int i = 0; i < count; ++i) lost[i] = x[i] - terms[0].values[i] * terms[0].scale;
    terms[1].fill(lost, count);
  }

  template <class W, int R>
  static INLINE void multiply(const FineBlock* x, const uint32_t* w, Floats (&sums)[R][kVectors]) {
    _Pragma("GCC unroll 1") for (int term = 0; term < 2; ++term) {
      ByteBlock::multiply<W, R, 2>(reinterpret_cast<const ByteBlock*>(x) + term, w, sums);
    }
  }
};

// Walks ahead of the arithmetic, a little for each block, so that memory is never idle.
struct Prefetcher {
  uintptr_t next;
  int64_t stride;

  INLINE void step() {
    for (int64_t i = 0; i < stride; i += kCacheLine) {
      __builtin_prefetch(reinterpret_cast<const void*>(next + i), 0, 2);
    }
    next += stride;
  }
};

template <class W, class Block, int R>
__attribute__((noinline)) void tile(const Matmul& m, const Block* x, const uint32_t* w, int64_t row,
                                    int64_t channel, Prefetcher& shared) {
  Floats sums[R][kVectors] = {};
  Prefetcher ahead = shared;
  for (int64_t left = ceil_div(m.columns, kBlock); left; --left, x += kRows, w += kBlockWords<W>) {
    ahead.step();
    Block::template multiply<W, R>(x, w, sums);
  }
  shared = ahead;
  UNROLL for (int v = 0; v < kVectors; ++v) {
    const int64_t at = channel + v * kLanes;
    if (at >= m.channels) break;
    UNROLL for (int r = 0; r < R; ++r) {
      store_first(m.out + m.row_at(row + r) * m.channels + at,
                  sums[r][v] * load<Floats>(w + v * kLanes), m.channels - at);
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
        item_panels_(ceil_div(kItemBytes, panel_bytes_)),
        band_items_(ceil_div(panels_, item_panels_)),
        bands_(std::min(groups_, ceil_div(blocks_of_x(m) * sizeof(Block), kActivationBytes))) {}

  int64_t items() const { return bands_ * band_items_; }

  void fill_row(int64_t row) const {
    const float* in = m_.x + m_.row_at(row) * m_.columns;
    for (int64_t b = 0; b < blocks_; ++b) {
      x_[(row / kRows * blocks_ + b) * kRows + row % kRows].fill(in + b * kBlock,
                                                                 m_.columns - b * kBlock);
    }
  }

  void multiply(int64_t item) const {
    constexpr int kPasses = kPanel / (kVectors * kLanes);
    const int64_t band = item / band_items_, first_panel = item % band_items_ * item_panels_;
    const int64_t first = groups_ * band / bands_, last = groups_ * (band + 1) / bands_;
    const int64_t sweeps = (last - first) * kPasses;
    for (int64_t p = first_panel; p < std::min(panels_, first_panel + item_panels_); ++p) {
      const uint32_t* w = m_.words + p * panel_bytes_ / 4;
      // One sweep fetches just ahead of itself; several share the fetching of the next panel.
      Prefetcher ahead{reinterpret_cast<uintptr_t>(w) + (sweeps == 1 ? kLookAhead : panel_bytes_),
                       ceil_div(kBlockWords<W> * 4, sweeps)};
      for (int64_t group = first; group < last; ++group) {
        with_constant<kRows>(std::min<int64_t>(kRows, m_.rows - group * kRows), [&](auto rows) {
          for (int lane = 0; lane < kPanel; lane += kVectors * kLanes) {
            tile<W, Block, rows()>(m_, x_ + group * blocks_ * kRows, w + lane, group * kRows,
                                   p * kPanel + lane, ahead);
          }
        });
      }
    }
  }

 private:
  Matmul m_;
  Block* x_;
  int64_t blocks_, groups_, panels_, panel_bytes_, item_panels_, band_items_, bands_;
};

// Calls `body` with the types of the weights and of the blocks of x that meet them.
template <class Body>
void with_types(const Matmul& m, Body body) {
  with_format(m.format, [&](auto format) {
    if constexpr (decltype(format)::kInteger) {
      if (m.terms == 1) return body(format, ByteBlock{});
      if (m.terms == 2) return body(format, FineBlock{});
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
    using Whole = Product<decltype(format), Block>;
    const Whole product(m, scratch<Block>(Whole::blocks_of_x(m)));
    parallel_rows(m.rows, [&](int64_t row) { product.fill_row(row); });
    parallel_for(product.items(), [&](int64_t item) { product.multiply(item); });
  });
}

}  // namespace jetllama

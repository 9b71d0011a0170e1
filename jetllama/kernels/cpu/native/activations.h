// The activation formats that a matmul converts x to. A row is stored as blocks, kRows apart.
//
// `fill_row` converts a row. `multiply_rows` adds to a register tile the products of R rows with
// V vectors of channels, whose weights have the format W.
#pragma once

#include "formats.h"

namespace jetllama {

constexpr int kPanel = 32, kBlock = 32;

namespace matmul_detail {

template <class W>
constexpr int kBlockWords = (kBlock / W::kPerWord + W::kBlockwise) * kPanel;

constexpr int kPanelVectors = kPanel / kLanes;

// A tile's position in the weights. A tile that is wider than a panel spans adjacent panels.
struct Lines {
  const uint32_t* first;
  int64_t panel_words;

  INLINE const uint32_t* address(int64_t line, int channel) const {
    return first + channel / kPanel * panel_words + line * kPanel + channel % kPanel;
  }

  INLINE Words at(int64_t line, int vector) const { return load<Words>(address(line, vector * kLanes)); }

  // Each channel's i-th value in the line, as floats.
  template <class W>
  INLINE Floats value(int64_t line, int vector, int i) const {
    if constexpr (std::is_same_v<W, Float16>) {
      const int channel = vector * kLanes, in_run = channel % W::kRun;
      const auto* run = reinterpret_cast<const Float16Bits*>(address(line, channel - in_run));
      return load_floats(run + i * W::kRun + in_run);
    } else {
      return W::value(at(line, vector), i);
    }
  }
};

// Prefetches weights ahead of the arithmetic, a little per block, so that memory is never idle.
struct Prefetcher {
  uintptr_t next;
  int64_t stride;

  template <int V>
  INLINE void step(Lines w) {
    for (int64_t i = 0; i < stride; i += kCacheLine) {
      UNROLL for (int panel = 0; panel * kPanelVectors < V; ++panel) {
        __builtin_prefetch(reinterpret_cast<const void*>(next + panel * w.panel_words * 4 + i), 0, 2);
      }
    }
    next += stride;
  }
};

// The base of a format with independent blocks. Its `fill` takes `count` floats, and pads with 0.
template <class Block>
struct BlockByBlock {
  static INLINE void fill_row(const float* x, int64_t columns, Block* to) {
    for (int64_t at = 0; at < columns; at += kBlock, to += kRows) to->fill(x + at, columns - at);
  }

  template <class W, int R, int V>
  static INLINE void multiply_rows(const Block* x, Lines w, int64_t blocks,
                                   Floats (&sums)[R][V], Prefetcher& ahead) {
    for (; blocks; --blocks, x += kRows, w.first += kBlockWords<W>) {
      ahead.step<V>(w);
      Block::template multiply<W, R, V>(x, w, sums);
    }
  }
};

struct FloatBlock : BlockByBlock<FloatBlock> {
  float values[kBlock];

  INLINE void fill(const float* x, int64_t count) {
    UNROLL for (int i = 0; i < kBlock; i += kLanes) {
      store(values + i, load_first(x + std::min<int64_t>(i, count), count - i));
    }
  }

  template <class W, int R, int V>
  static INLINE void multiply(const FloatBlock* x, Lines w, Floats (&sums)[R][V]) {
    constexpr int kLines = kBlock / W::kPerWord;
    _Pragma("GCC unroll 2") for (int line = 0; line < kLines; ++line) {
      UNROLL for (int i = 0; i < W::kPerWord; ++i) {
        UNROLL for (int v = 0; v < V; ++v) {
          Floats weight = w.value<W>(line, v, i);
          if constexpr (W::kBlockwise) {
            Words pair = w.at(kLines, v);
            weight = fmadd(weight, W::scale(pair), W::offset(pair));
          }
          UNROLL for (int r = 0; r < R; ++r) {
            sums[r][v] = fmadd(weight, x[r].values[line * W::kPerWord + i], sums[r][v]);
          }
        }
      }
    }
  }
};

// Llama's activations have outlier channels, so each block of a row has its own scale.
struct Int8Block : BlockByBlock<Int8Block> {
  int8_t values[kBlock];
  float scale;
  float total;       // The rounded values' sum times scale: what a weight's offset multiplies.
  int32_t unbiased;  // The starting sum that cancels kDotBias.

  INLINE void fill(const float* x, int64_t count) {
    Floats parts[kBlock / kLanes], maxima{};
    UNROLL for (int i = 0; i < kBlock; i += kLanes) {
      parts[i / kLanes] = load_first(x + std::min<int64_t>(i, count), count - i);
      maxima = max(maxima, magnitude(parts[i / kLanes]));
    }
    scale = max_lane(maxima) * (1.0f / 127);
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

  template <class W, int R, int V, int Stride = 1>
  static INLINE void multiply(const Int8Block* x, Lines w, Floats (&sums)[R][V]) {
    constexpr bool kNibbles = W::kPerWord == 8;
    Ints dots[R][V];
    UNROLL for (int r = 0; r < R; ++r) {
      UNROLL for (int v = 0; v < V; ++v) dots[r][v] = splat(kNibbles ? 0 : x[r * Stride].unbiased);
    }
    UNROLL for (int quad = 0; quad < kBlock / 4; ++quad) {
      UNROLL for (int r = 0; r < R; ++r) {
        const Ints four = splat(load<int32_t>(x[r * Stride].values + 4 * quad));
        UNROLL for (int v = 0; v < V; ++v) {
          Words bytes = w.at(kNibbles ? quad / 2 : quad, v);
          if constexpr (kNibbles) {
            dots[r][v] = dot_nibbles(dots[r][v], bytes >> quad % 2 * 4 & 0x0f0f0f0fu, four);
          } else {
            dots[r][v] = dot_bytes(dots[r][v], bytes, four);
          }
        }
      }
    }
    UNROLL for (int r = 0; r < R; ++r) {
      UNROLL for (int v = 0; v < V; ++v) {
        Floats dot = to_floats(kNibbles ? finish_nibbles(dots[r][v]) : dots[r][v]);
        if constexpr (W::kBlockwise) {
          Words pair = w.at(kBlock / W::kPerWord, v);
          dot *= W::scale(pair);
          if constexpr (kNibbles) sums[r][v] = fmadd(W::offset(pair), x[r * Stride].total, sums[r][v]);
        }
        sums[r][v] = fmadd(dot, x[r * Stride].scale, sums[r][v]);
      }
    }
  }
};

// An Int8Block, and a second one for its rounding error.
struct TwoTermInt8Block : BlockByBlock<TwoTermInt8Block> {
  Int8Block terms[2];

  INLINE void fill(const float* x, int64_t count) {
    float residual[kBlock];
    terms[0].fill(x, count);
    count = std::min<int64_t>(count, kBlock);
    for (int i = 0; i < count; ++i) residual[i] = x[i] - terms[0].values[i] * terms[0].scale;
    terms[1].fill(residual, count);
  }

  template <class W, int R, int V>
  static INLINE void multiply(const TwoTermInt8Block* x, Lines w, Floats (&sums)[R][V]) {
    _Pragma("GCC unroll 1") for (int term = 0; term < 2; ++term) {
      Int8Block::multiply<W, R, V, 2>(reinterpret_cast<const Int8Block*>(x) + term, w, sums);
    }
  }
};

// For int8 weights on a CPU that multiplies 16-bit numbers as fast as bytes. That is precision
// enough for a whole row to share a scale, so sums can stay integers from one block to the next.
struct Int16Block {
  // Each four values are in the order 0, 2, 1, 3: a word's even bytes, then its odd ones.
  int16_t values[kBlock];
  float scale;

  static constexpr int64_t kRun = 16;  // The products of this many blocks are sure to fit 32 bits.

  static INLINE void fill_row(const float* x, int64_t columns, Int16Block* to) {
    Floats maxima{}, nans{};
    for (int64_t at = 0; at < columns; at += kLanes) {
      const Floats part = load_first(x + at, columns - at);
      maxima = max(maxima, magnitude(part));
      nans = (Floats)((Words)nans | (Words)(part - part));  // Zero, unless x holds a NaN.
    }
    const float scale = max_lane(maxima) * (1.0f / 32767) + sum_lanes(nans);
    const float inverse = scale > 1e-30f ? 1 / scale : 0;
    for (int64_t first = 0; first < columns; first += kBlock, to += kRows) {
      to->scale = scale;
      UNROLL for (int i = 0; i < kBlock; i += kLanes) {
        const Floats part = load_first(x + std::min(first + i, columns), columns - first - i);
        Floats reordered;
        UNROLL for (int lane = 0; lane < kLanes; ++lane) {
          reordered[lane] = part[lane / 4 * 4 + lane % 2 * 2 + lane / 2 % 2];
        }
        narrow(to->values + i, nearest(reordered * inverse));
      }
    }
  }

  template <class W, int R, int V>
  static INLINE void multiply_rows(const Int16Block* x, Lines w, int64_t blocks,
                                   Floats (&sums)[R][V], Prefetcher& ahead) {
    for (int64_t run; blocks; blocks -= run) {
      run = W::kBlockwise ? 1 : std::min(kRun, blocks);
      const Int16Block* const first = x;
      Ints dots[R][V] = {};
      for (; x < first + run * kRows; x += kRows, w.first += kBlockWords<W>) {
        ahead.step<V>(w);
        add_block(x, w, dots);
      }
      UNROLL for (int v = 0; v < V; ++v) {
        Floats scale = splat(1.0f);
        if constexpr (W::kBlockwise) scale = W::scale(w.at(-1, v));
        UNROLL for (int r = 0; r < R; ++r) {
          sums[r][v] = fmadd(to_floats(dots[r][v]) * scale, first[r].scale, sums[r][v]);
        }
      }
    }
  }

 private:
  template <int R, int V>
  static INLINE void add_block(const Int16Block* x, Lines w, Ints (&dots)[R][V]) {
    // Unrolled, this loop is slower.
    _Pragma("GCC unroll 1") for (int64_t quad = 0; quad < kBlock / 4; ++quad) {
      UNROLL for (int odd = 0; odd < 2; ++odd) {
        Ints weights[V];
        UNROLL for (int v = 0; v < V; ++v) {
          const Shorts bytes = (Shorts)w.at(quad, v);
          weights[v] = (Ints)((odd ? bytes : bytes << 8) >> 8);
        }
        UNROLL for (int r = 0; r < R; ++r) {
          const Ints two = splat(load<int32_t>(x[r].values + 4 * quad + 2 * odd));
          UNROLL for (int v = 0; v < V; ++v) dots[r][v] = dot_pairs(dots[r][v], weights[v], two);
        }
        asm volatile("" ::: "memory");  // Reloads the weights, as registers are scarce.
      }
    }
  }
};

}  // namespace matmul_detail
}  // namespace jetllama

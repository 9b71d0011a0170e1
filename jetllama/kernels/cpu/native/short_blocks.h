// Activations that are rounded to 16 bits. See matmul.h for what a type of block provides.
#pragma once

#include <cmath>

#include "formats.h"

namespace jetllama::matmul_detail {

// Int8 weights in 16 bits each. A quad is two lines: its even columns, and then its odd ones.
template <bool Blockwise>
struct ShortLevels : Traits<16, Blockwise> {};

// For int8 weights on a CPU that multiplies 16-bit numbers as fast as bytes. That is precision
// enough for a whole row to share a scale, so sums can stay integers from one block to the next.
struct ShortBlock {
  static constexpr int kTileRows = kRows;
  static constexpr int64_t kRun = 16;  // The products of this many blocks are sure to fit 32 bits.

  // Each four values are in the order 0, 2, 1, 3: a word's even bytes, then its odd ones.
  int16_t values[kBlock];
  float scale;
  // The starting sum of the run that begins here, which cancels the 128 added to each weight.
  int32_t unbiased;

  template <class W>
  using Wide = ShortLevels<W::kBlockwise>;

  template <class W>
  static INLINE void fill_row(const float* x, int64_t columns, ShortBlock* to) {
    Floats maxima{}, nans{};
    for (int64_t at = 0; at < columns; at += kLanes) {
      const Floats part = load_first(x + at, columns - at);
      maxima = max(maxima, magnitude(part));
      nans = (Floats)((Words)nans | (Words)(part - part));  // Zero, unless x holds a NaN.
    }
    const float scale = max_lane(maxima) * (1.0f / 32767) + sum_lanes(nans);
    const float inverse = scale > 1e-30f ? 1 / scale : 0;
    for (int64_t first = 0; first < columns;) {
      ShortBlock& head = *to;
      Floats sums{};  // They are exact, as a run's total is under 2^24.
      for (int block = 0; block < run<W>() && first < columns; ++block, first += kBlock, to += kTileRows) {
        UNROLL for (int i = 0; i < kBlock; i += kLanes) {
          const Floats part = load_first(x + std::min(first + i, columns), columns - first - i);
          Floats reordered;
          UNROLL for (int lane = 0; lane < kLanes; ++lane) {
            reordered[lane] = part[lane / 4 * 4 + lane % 2 * 2 + lane / 2 % 2];
          }
          const Ints rounded = nearest(reordered * inverse);
          narrow(to->values + i, rounded);
          sums += to_floats(rounded);
        }
      }
      head.scale = scale;
      head.unbiased = std::isfinite(scale) ? -W::kZero * int32_t(sum_lanes(sums)) : 0;
    }
  }

  template <class W>
  static INLINE void widen(Lines w, int v, uint32_t* to) {
    constexpr int kLines = Wide<W>::kValueLines;
    UNROLL for (int line = 0; line < kLines; ++line) store(to + line * kPanel, pairs<W>(w, line / 2, line % 2, v));
    if constexpr (W::kBlockwise) store(to + kLines * kPanel, W::scale(w, v));
  }

  template <class W, int R, int V>
  static INLINE void multiply_rows(const ShortBlock* x, Lines w, int64_t blocks,
                                   Floats (&sums)[R][V], Prefetcher& ahead) {
    for (int64_t count; blocks; blocks -= count) {
      count = std::min(run<W>(), blocks);
      const ShortBlock* const head = x;
      const Lines first = w;
      Ints dots[R][V];  // They may wrap round on the way, but their true totals fit.
      UNROLL for (int r = 0; r < R; ++r) {
        UNROLL for (int v = 0; v < V; ++v) dots[r][v] = splat(head[r].unbiased);
      }
      for (; x < head + count * kTileRows; x += kTileRows, w.first += kBlockWords<W>) {
        ahead.step<V>(w);
        add_block<W>(x, w, dots);
      }
      UNROLL for (int v = 0; v < V; ++v) {
        UNROLL for (int r = 0; r < R; ++r) {
          Floats dot = to_floats(dots[r][v]);
          if constexpr (W::kBlockwise) dot *= W::scale(first, v);
          sums[r][v] = fmadd(dot, head[r].scale, sums[r][v]);
        }
      }
    }
  }

 private:
  template <class W>
  static constexpr int64_t run() { return W::kBlockwise ? 1 : kRun; }

  template <class W>
  static INLINE Ints pairs(Lines w, int64_t quad, int odd, int v) {
    if constexpr (W::kValueLines == 16) return (Ints)w.at(2 * quad + odd, v);
    const auto bytes = (UnsignedShorts)w.at(quad, v);
    return (Ints)(odd ? bytes >> 8 : bytes & 255);
  }

  template <class W, int R, int V>
  static INLINE void add_block(const ShortBlock* x, Lines w, Ints (&dots)[R][V]) {
    // Unrolled, this loop is slower.
    _Pragma("GCC unroll 1") for (int64_t quad = 0; quad < kBlock / 4; ++quad) {
      UNROLL for (int odd = 0; odd < 2; ++odd) {
        Ints weights[V];
        UNROLL for (int v = 0; v < V; ++v) weights[v] = pairs<W>(w, quad, odd, v);
        UNROLL for (int r = 0; r < R; ++r) {
          const Ints two = splat(load<int32_t>(x[r].values + 4 * quad + 2 * odd));
          UNROLL for (int v = 0; v < V; ++v) dots[r][v] = dot_pairs(dots[r][v], weights[v], two);
        }
        forget_loads();
      }
    }
  }
};

}  // namespace jetllama::matmul_detail

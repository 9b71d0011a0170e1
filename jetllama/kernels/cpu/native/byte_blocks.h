// Activations that are rounded to bytes. See matmul.h for what a type of block provides.
#pragma once

#include <cmath>

#include "formats.h"

namespace jetllama::matmul_detail {

// The levels of W in a byte each, followed by a line of float32 scales and one of offsets.
template <int Largest, int Zero, bool HasOffsets>
struct ByteLevels : Traits<8, true> {
  static constexpr int kLargest = Largest, kZero = Zero, kScaleWords = (1 + HasOffsets) * kPanel;
  static constexpr bool kHasOffsets = HasOffsets;

  static INLINE Words levels(Lines w, int quad, int v) { return w.at(quad, v); }
  static INLINE Floats offset(Lines w, int v) { return (Floats)w.at(kValueLines + 1, v); }
};

// Llama's activations have outlier channels, so each block of a row has its own scale.
struct RoundedBytes {
  int8_t values[kBlock];
  float scale;
  float total;  // The rounded values' sum times scale: what a weight's offset multiplies.
  int32_t unbiased;  // The starting sum, which cancels what is added to each weight.

  // Takes `count` floats, and pads with zeros. The weights will each be `bias` too large.
  INLINE void fill(const float* x, int64_t count, int bias) {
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
    const float all = sum_lanes(sums);
    const bool is_number = std::abs(all) <= 127 * kBlock;  // Or else x held a NaN.
    if (!is_number) scale = __builtin_nanf("");
    total = all * scale;
    unbiased = is_number ? -bias * int32_t(all) : 0;
  }
};

// With two terms, the second holds the first's rounding error.
template <int Terms>
struct ByteBlock {
  static constexpr int kTileRows = kRows;
  RoundedBytes terms[Terms];

  // Two terms are for logits, which never have many rows.
  template <class W>
  using Wide = std::conditional_t<W::kValueLines == 8 || Terms == 2, W,
                                  ByteLevels<W::kLargest, W::kZero, W::kHasOffsets>>;

  template <class W>
  static INLINE void fill_row(const float* x, int64_t columns, ByteBlock* to) {
    constexpr int kBias = level_bias(W::kLargest, W::kZero);
    for (int64_t first = 0; first < columns; first += kBlock, to += kTileRows) {
      RoundedBytes& rounded = to->terms[0];
      rounded.fill(x + first, columns - first, kBias);
      if constexpr (Terms == 2) {
        float residual[kBlock];
        const int64_t count = std::min<int64_t>(columns - first, kBlock);
        for (int i = 0; i < count; ++i) residual[i] = x[first + i] - rounded.values[i] * rounded.scale;
        to->terms[1].fill(residual, count, kBias);
      }
    }
  }

  template <class W>
  static INLINE void widen(Lines w, int v, uint32_t* to) {
    constexpr int kQuads = kBlock / 4;
    UNROLL for (int quad = 0; quad < kQuads; ++quad) store(to + quad * kPanel, W::levels(w, quad, v));
    store(to + kQuads * kPanel, W::scale(w, v));
    if constexpr (W::kHasOffsets) store(to + (kQuads + 1) * kPanel, W::offset(w, v));
  }

  template <class W, int R, int V>
  static INLINE void multiply_rows(const ByteBlock* x, Lines w, int64_t blocks,
                                   Floats (&sums)[R][V], Prefetcher& ahead) {
    for (; blocks; --blocks, x += kTileRows, w.first += kBlockWords<W>) {
      ahead.step<V>(w);
      _Pragma("GCC unroll 1") for (int term = 0; term < Terms; ++term) add_term<W>(x, term, w, sums);
    }
  }

 private:
  template <class W, int R, int V>
  static INLINE void add_term(const ByteBlock* x, int term, Lines w, Floats (&sums)[R][V]) {
    constexpr int kQuads = kBlock / 4, kRun = std::min(kQuads, byte_run(W::kLargest));
    Ints dots[R][V];
    UNROLL for (int r = 0; r < R; ++r) {
      UNROLL for (int v = 0; v < V; ++v) dots[r][v] = splat(W::kZero ? x[r].terms[term].unbiased : 0);
    }
    UNROLL for (int first = 0; first < kQuads; first += kRun) {
      Ints run[R][V];
      UNROLL for (int r = 0; r < R; ++r) {
        UNROLL for (int v = 0; v < V; ++v) run[r][v] = start_bytes(dots[r][v]);
      }
      UNROLL for (int quad = first; quad < first + kRun; ++quad) {
        Words weights[V];
        UNROLL for (int v = 0; v < V; ++v) weights[v] = W::levels(w, quad, v);
        UNROLL for (int r = 0; r < R; ++r) {
          const Ints four = splat(load<int32_t>(x[r].terms[term].values + 4 * quad));
          UNROLL for (int v = 0; v < V; ++v) run[r][v] = dot_bytes<W::kLargest>(run[r][v], weights[v], four);
        }
        if constexpr (R * V > kRows && kLanes == 8) forget_loads();
      }
      UNROLL for (int r = 0; r < R; ++r) {
        UNROLL for (int v = 0; v < V; ++v) dots[r][v] = finish_bytes(dots[r][v], run[r][v]);
      }
    }
    UNROLL for (int v = 0; v < V; ++v) {
      UNROLL for (int r = 0; r < R; ++r) {
        const RoundedBytes& row = x[r].terms[term];
        Floats dot = to_floats(dots[r][v]);
        if constexpr (W::kBlockwise) dot *= W::scale(w, v);
        if constexpr (W::kHasOffsets) sums[r][v] = fmadd(W::offset(w, v), row.total, sums[r][v]);
        sums[r][v] = fmadd(dot, row.scale, sums[r][v]);
      }
    }
  }
};

}  // namespace jetllama::matmul_detail

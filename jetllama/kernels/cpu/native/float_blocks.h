// Activations that stay in float32. See matmul.h for what a type of block provides.
#pragma once

#include "formats.h"

namespace jetllama::matmul_detail {

struct FloatBlock {
  static constexpr int kTileRows = kFloatRows;
  float values[kBlock];

  // Unpacking 16-bit floats in registers costs less than reading twice the bytes from the cache.
  template <class W>
  using Wide = std::conditional_t<(W::kValueLines < 16), Float32, W>;

  template <class W>
  static INLINE void fill_row(const float* x, int64_t columns, FloatBlock* to) {
    for (int64_t first = 0; first < columns; first += kBlock, to += kTileRows) {
      UNROLL for (int i = 0; i < kBlock; i += kLanes) {
        store(to->values + i, load_first(x + std::min(first + i, columns), columns - first - i));
      }
    }
  }

  template <class W>
  static INLINE void widen(Lines w, int v, uint32_t* to) {
    UNROLL for (int column = 0; column < kBlock; ++column) {
      store(to + column * kPanel, weight<W>(w, column / W::kPerLine, column % W::kPerLine, v));
    }
  }

  template <class W, int R, int V>
  static INLINE void multiply_rows(const FloatBlock* x, Lines w, int64_t blocks,
                                   Floats (&sums)[R][V], Prefetcher& ahead) {
    constexpr int kColumns = W::kPerLine <= 2 ? 8 : W::kPerLine, kParts = kBlock / kColumns;
    for (; blocks; --blocks, x += kTileRows, w.first += kBlockWords<W>) {
      _Pragma("GCC unroll 1") for (int part = 0; part < kParts; ++part) {
        ahead.step<V, kParts>(w);
        UNROLL for (int i = 0; i < kColumns; ++i) {
          const int line = part * (kColumns / W::kPerLine) + i / W::kPerLine;
          Floats weights[V];
          UNROLL for (int v = 0; v < V; ++v) weights[v] = weight<W>(w, line, i % W::kPerLine, v);
          UNROLL for (int r = 0; r < R; ++r) {
            const float value = (x[r].values + part * kColumns)[i];
            UNROLL for (int v = 0; v < V; ++v) add_product(sums[r][v], weights[v], splat(value));
          }
          if constexpr (R * V > kRows) forget_loads();
        }
      }
    }
  }

 private:
  template <class W>
  static INLINE Floats weight(Lines w, int line, int i, int v) {
    const Floats value = W::value(w, line, i, v);
    if constexpr (W::kBlockwise) return fmadd(value, W::scale(w, v), W::offset(w, v));
    return value;
  }
};

}  // namespace jetllama::matmul_detail

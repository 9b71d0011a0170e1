// Attention over pages of float32, bfloat16 or float16.
#pragma once

#include "attention_tile.h"

namespace jetllama::attention_detail {

INLINE void encode(float x, float* to) { *to = x; }

INLINE void encode(float x, BFloat16Bits* to) {
  const uint32_t bits = load<uint32_t>(&x);
  *to = BFloat16Bits((bits + 0x7fff + (bits >> 16 & 1)) >> 16);
}

// Saturates at the largest float16, since an infinity would spoil every later token.
INLINE void encode(float x, Float16Bits* to) { *to = to_float16(std::clamp(x, -65504.0f, 65504.0f)); }

template <class T>
struct FloatPages {
  static void write(const Attention& a, int64_t half, int64_t slot, const float* key,
                    const float* value) {
    const int64_t width = a.width();
    T *keys = a.page<T>(half), *values = a.page<T>(half + 1);
    for (int64_t d = 0; d < a.head_dim; ++d) encode(key[d], keys + d * kPage + slot);
    for (int64_t d = 0; d < width; ++d) encode(value[d], values + slot * width + d);
  }

  // sums[r][v] += the sum over i of left[r][i] * right[v][i], where right[v][i] is a vector.
  template <int R, int V>
  static INLINE void accumulate(Floats (&sums)[R][V], const float* left, int64_t left_stride,
                                const T* const (&right)[V], int64_t right_stride, int64_t count,
                                const T* const (&prefetch)[V]) {
    for (int64_t i = 0; i < count; ++i) {
      Floats columns[V];
      UNROLL for (int v = 0; v < V; ++v) columns[v] = load_floats(right[v] + i * right_stride);
      UNROLL for (int r = 0; r < R; ++r) {
        const float value = left[r * left_stride + i];
        UNROLL for (int v = 0; v < V; ++v) add_product(sums[r][v], columns[v], splat(value));
      }
      __builtin_prefetch(prefetch[i % V] + i * right_stride);
    }
  }

  template <int R>
  static void attend(const Tile& tile) {
    const Attention& a = tile.a;
    const int64_t width = a.width(), length = tile.length, stride = tile.stride();
    float* queries = scratch<float>(R * (width + stride));
    float* scores = queries + R * width;
    auto keys_at = [&](int64_t slot) { return a.page<const T>(tile.half(slot)); };
    auto values_at = [&](int64_t slot) { return a.page<const T>(tile.half(slot) + 1); };

    for (int r = 0; r < R; ++r) tile.load_query(r, queries + r * width);
    for (int64_t at = 0; at < length; at += kSpan) {
      const T *keys[kVectors], *prefetch[kVectors];
      UNROLL for (int v = 0; v < kVectors; ++v) {
        keys[v] = keys_at(at + v * kLanes) + (at + v * kLanes) % kPage;
        const int64_t next = at + kSpan + v * kLanes;
        prefetch[v] = next < length ? keys_at(next) : values_at(v * kLanes);
      }
      Floats sums[R][kVectors] = {};
      accumulate(sums, queries, width, keys, kPage, a.head_dim, prefetch);
      UNROLL for (int v = 0; v < kVectors; ++v) {
        UNROLL for (int r = 0; r < R; ++r) store(scores + r * stride + at + v * kLanes, sums[r][v]);
      }
    }

    float totals[R];
    for (int r = 0; r < R; ++r) totals[r] = softmax_weights(tile, r, scores + r * stride);

    for (int64_t channel = 0; channel < a.head_dim; channel += kSpan) {
      if (a.head_dim - channel > kSpan / 2) {
        weigh_values<R, kVectors>(tile, scores, totals, channel);
      } else {
        weigh_values<R, kVectors / 2>(tile, scores, totals, channel);
      }
    }
  }

  // Stores V vectors of each row's result, from `channel` on.
  template <int R, int V>
  static INLINE void weigh_values(const Tile& tile, const float* weights, const float* totals, int64_t channel) {
    const int64_t width = tile.a.width();
    auto values_at = [&](int64_t slot) { return tile.a.page<const T>(tile.half(slot) + 1) + channel; };
    Floats sums[R][V] = {};
    // Slots before the window or past the end may hold NaN, so they are never read.
    for (int64_t at = 0, slot = tile.visible_begin(0); at < tile.length; at += kPage, slot = 0) {
      const T *values[V], *prefetch[V];
      UNROLL for (int v = 0; v < V; ++v) {
        values[v] = values_at(at) + slot * width + v * kLanes;
        prefetch[v] = values_at(at + 4 * kPage);
      }
      const int64_t count = std::min<int64_t>(kPage, tile.length - at) - slot;
      accumulate(sums, weights + at + slot, tile.stride(), values, width, count, prefetch);
    }
    UNROLL for (int r = 0; r < R; ++r) {
      UNROLL for (int v = 0; v < V; ++v) tile.store_result(r, channel + v * kLanes, sums[r][v] / totals[r]);
    }
  }
};

}  // namespace jetllama::attention_detail

// Attention over int8 pages. Queries and weights are rounded to 16 bits, which loses next to
// nothing, and lets one instruction do the work of two in float32.
#pragma once

#include "attention_tile.h"

namespace jetllama::attention_detail {

// Rounds `count` floats, a multiple of kLanes, to an integer type. Returns the scale that restores them.
template <class T>
INLINE float round_to(const float* x, int64_t count, T* to) {
  constexpr float kLargest = std::numeric_limits<T>::max();
  Floats peaks = splat(1e-30f);
  for (int64_t i = 0; i < count; i += kLanes) peaks = max(peaks, magnitude(load<Floats>(x + i)));
  const float peak = max_lane(peaks), inverse = kLargest / peak;
  for (int64_t i = 0; i < count; i += kLanes) narrow(to + i, nearest(load<Floats>(x + i) * inverse));
  return peak / kLargest;
}

struct IntegerPages {
  // Weights share a scale over a run of this many positions. Their sum then fits 32 bits, and one
  // token that takes nearly all the attention leaves the other runs their precision.
  static constexpr int kRun = 256;

  static void write(const Attention& a, int64_t half, int64_t slot, const float* key,
                    const float* value) {
    const int64_t width = a.width();
    int8_t* row = scratch<int8_t>(width);
    int8_t *keys = a.page<int8_t>(half), *values = a.page<int8_t>(half + 1);
    a.scales(half)[slot] = round_to(key, width, row);
    for (int64_t d = 0; d < width; d += 2) store(keys + d * kPage + 2 * slot, load<int16_t>(row + d));
    a.scales(half + 1)[slot] = round_to(value, width, row);
    for (int64_t d = 0; d < width; ++d) values[slot / 2 * 2 * width + 2 * d + slot % 2] = row[d];
  }

  // sums[r][v] += the sum over i of left[r][i] * right[v][i], where right[v][i] is a vector. The
  // vectors for an even i and the next are interleaved.
  template <int R>
  static INLINE void accumulate(Ints (&sums)[R][kVectors], const int16_t* left, int64_t left_stride,
                                const int8_t* const (&right)[kVectors], int64_t right_stride,
                                int64_t count, const int8_t* const (&upcoming)[kVectors]) {
    for (int64_t i = 0; i < count; i += 2) {
      Ints columns[kVectors];
      UNROLL for (int v = 0; v < kVectors; ++v) columns[v] = widen_pairs(right[v] + i * right_stride);
      UNROLL for (int r = 0; r < R; ++r) {
        const Ints pair = splat(load<int32_t>(left + r * left_stride + i));
        UNROLL for (int v = 0; v < kVectors; ++v) sums[r][v] = dot_pairs(sums[r][v], columns[v], pair);
      }
      __builtin_prefetch(upcoming[i % kVectors] + i * right_stride);
      __builtin_prefetch(upcoming[(i + 1) % kVectors] + (i + 1) * right_stride);
    }
  }

  template <int R>
  static INLINE void score(const Tile& tile, const int16_t* queries, const float* query_scales,
                           float* scores) {
    const Attention& a = tile.a;
    for (int64_t at = 0; at < tile.length; at += kSpan) {
      const int8_t *keys[kVectors], *upcoming[kVectors];
      UNROLL for (int v = 0; v < kVectors; ++v) {
        const int64_t slot = at + v * kLanes, next = slot + kSpan;
        keys[v] = a.page<int8_t>(tile.half(slot)) + slot % kPage * 2;
        upcoming[v] = a.page<int8_t>(next < tile.length ? tile.half(next) : tile.half(v * kLanes) + 1);
        __builtin_prefetch(a.scales(tile.half(next)));
        __builtin_prefetch(a.scales(tile.half(next) + 1));
      }
      Ints sums[R][kVectors] = {};
      accumulate<R>(sums, queries, a.width(), keys, kPage, a.head_dim, upcoming);
      UNROLL for (int v = 0; v < kVectors; ++v) {
        const int64_t slot = at + v * kLanes;
        const Floats scale = load<Floats>(a.scales(tile.half(slot)) + slot % kPage);
        UNROLL for (int r = 0; r < R; ++r) {
          store(scores + r * tile.stride() + slot, to_floats(sums[r][v]) * scale * query_scales[r]);
        }
      }
    }
  }

  // Adds the values of slots `from` up to `to`, which are whole pages, to results [R][width].
  template <int R>
  static INLINE void mix(const Tile& tile, const float* weights, int64_t from, int64_t to,
                         float* results) {
    const Attention& a = tile.a;
    const int64_t width = a.width();
    alignas(kCacheLine) float scaled[R][kRun];
    alignas(kCacheLine) int16_t levels[R][kRun];
    for (int64_t at = from; at < to; at += kLanes) {
      const Floats scale = load<Floats>(a.scales(tile.half(at) + 1) + at % kPage);
      UNROLL for (int r = 0; r < R; ++r) {
        const Floats weight = load<Floats>(weights + r * tile.stride() + at);
        store(scaled[r] + at - from, weight > 0 ? weight * scale : Floats{});  // A stale scale may be NaN.
      }
    }
    float scales[R];
    for (int r = 0; r < R; ++r) scales[r] = round_to(scaled[r], to - from, levels[r]);
    for (int64_t channel = 0; channel < a.head_dim; channel += kSpan) {
      Ints sums[R][kVectors] = {};
      for (int64_t at = from; at < to; at += kPage) {
        const int8_t *values[kVectors], *upcoming[kVectors];
        UNROLL for (int v = 0; v < kVectors; ++v) {
          values[v] = a.page<int8_t>(tile.half(at) + 1) + 2 * (channel + v * kLanes);
          upcoming[v] = a.page<int8_t>(tile.half(at + 4 * kPage) + 1) + channel;
        }
        accumulate<R>(sums, levels[0] + at - from, kRun, values, width, kPage, upcoming);
      }
      UNROLL for (int r = 0; r < R; ++r) {
        UNROLL for (int v = 0; v < kVectors; ++v) {
          float* result = results + r * width + channel + v * kLanes;
          store(result, load<Floats>(result) + to_floats(sums[r][v]) * scales[r]);
        }
      }
    }
  }

  template <int R>
  static void attend(const Tile& tile) {
    const int64_t width = tile.a.width(), stride = tile.stride();
    int16_t* queries = scratch<int16_t>(R * width);
    float* results = scratch<float>(R * (width + stride));
    float* scores = results + R * width;
    float query_scales[R], totals[R];
    for (int r = 0; r < R; ++r) {
      tile.load_query(r, results);
      query_scales[r] = round_to(results, width, queries + r * width);
    }
    score<R>(tile, queries, query_scales, scores);
    for (int r = 0; r < R; ++r) totals[r] = soften(tile, r, scores + r * stride);

    std::fill_n(results, R * width, 0.0f);
    const int64_t end = ceil_div(tile.length, kPage) * kPage;
    for (int64_t from = 0, to; from < end; from = to) {
      to = std::min(end, from + kRun - (tile.origin + from) % kRun);
      mix<R>(tile, scores, from, to, results);
    }
    for (int r = 0; r < R; ++r) {
      for (int64_t channel = 0; channel < width; channel += kLanes) {
        tile.store_result(r, channel, load<Floats>(results + r * width + channel) / totals[r]);
      }
    }
  }
};

}  // namespace jetllama::attention_detail

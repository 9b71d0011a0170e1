// Attention over int8 pages. Queries and weights are rounded to 16 bits, which loses next to
// nothing, and lets one instruction do the work of two in float32.
#pragma once

#include "attention_tile.h"

namespace jetllama::attention_detail {

// Quantizes `count` floats, a multiple of kLanes, to an integer type, and returns their scale.
// One lane of `maxima` must hold the largest of their magnitudes.
template <class T>
INLINE float quantize(const float* x, int64_t count, Floats maxima, T* to) {
  constexpr float kLargest = std::numeric_limits<T>::max();
  const float maximum = max_lane(max(splat(1e-30f), maxima)), inverse = kLargest / maximum;
  for (int64_t i = 0; i < count; i += kLanes) narrow(to + i, nearest(load<Floats>(x + i) * inverse));
  return maximum / kLargest;
}

template <class T>
INLINE float quantize(const float* x, int64_t count, T* to) {
  Floats maxima{};
  for (int64_t i = 0; i < count; i += kLanes) maxima = max(maxima, magnitude(load<Floats>(x + i)));
  return quantize(x, count, maxima, to);
}

struct IntegerPages {
  // Weights share a scale over a run of this many positions. Their sum then fits 32 bits, and one
  // token that takes nearly all the attention leaves the other runs their precision.
  static constexpr int kRun = 256;
  static constexpr int kSpanPages = kSpan / kPage;

  static void write(const Attention& a, int64_t half, int64_t slot, const float* key,
                    const float* value) {
    const int64_t width = a.width();
    int8_t* row = scratch<int8_t>(width);
    int8_t *keys = a.page<int8_t>(half), *values = a.page<int8_t>(half + 1);
    a.scales(half)[slot] = quantize(key, width, row);
    for (int64_t d = 0; d < width; d += 2) store(keys + d * kPage + 2 * slot, load<int16_t>(row + d));
    a.scales(half + 1)[slot] = quantize(value, width, row);
    for (int64_t d = 0; d < width; ++d) values[slot / 2 * 2 * width + 2 * d + slot % 2] = row[d];
  }

  // A page's keys or values, and their scales.
  struct Half {
    const int8_t* bytes;
    const float* scales;
  };
  struct Page {
    Half keys, values;
  };
  static constexpr int kPagesAhead = 4;

  // The tile's pages. The last is repeated for as far as the loops read or prefetch past the end.
  static const Page* find_pages(const Tile& tile) {
    const int64_t count = ceil_div(tile.padded, kPage) + kPagesAhead;
    Page* pages = scratch<Page>(count);
    for (int64_t i = 0; i < count; ++i) {
      const int64_t half = tile.half(i * kPage);
      pages[i] = {{tile.a.page<int8_t>(half), tile.a.scales(half)},
                  {tile.a.page<int8_t>(half + 1), tile.a.scales(half + 1)}};
    }
    return pages;
  }

  // sums[r][v] += the sum over i of left[r][i] * right[v][i], where right[v][i] is a vector. The
  // vectors for an even i and the next are interleaved. It prefetches as many bytes as it reads.
  template <int R>
  static INLINE void accumulate(Ints (&sums)[R][kVectors], const int16_t* left, int64_t left_stride,
                                const int8_t* const (&right)[kVectors], int64_t right_stride,
                                int64_t count, const int8_t* const (&prefetch)[kSpanPages]) {
    _Pragma("GCC unroll 2") for (int64_t i = 0; i < count; i += 2) {
      Ints columns[kVectors];
      UNROLL for (int v = 0; v < kVectors; ++v) columns[v] = widen_pairs(right[v] + i * right_stride);
      UNROLL for (int r = 0; r < R; ++r) {
        const Ints pair = splat(load<int32_t>(left + r * left_stride + i));
        UNROLL for (int v = 0; v < kVectors; ++v) sums[r][v] = dot_pairs(sums[r][v], columns[v], pair);
      }
      UNROLL for (const int8_t* bytes : prefetch) __builtin_prefetch(bytes + i * kPage);
    }
  }

  template <int R>
  static INLINE void score(const Tile& tile, const Page* pages, const int16_t* queries,
                           const float* query_scales, float* scores) {
    const int64_t width = tile.a.width(), head_dim = tile.a.head_dim, stride = tile.stride();
    for (int64_t at = 0, end = tile.length; at < end; at += kSpan, pages += kSpanPages) {
      const int8_t *keys[kVectors], *prefetch[kSpanPages];
      UNROLL for (int v = 0; v < kVectors; ++v) {
        keys[v] = pages[v * kLanes / kPage].keys.bytes + v * kLanes % kPage * 2;
      }
      UNROLL for (int p = 0; p < kSpanPages; ++p) {
        prefetch[p] = pages[kPagesAhead + p].keys.bytes;
        __builtin_prefetch(pages[kPagesAhead + p].keys.scales);
        __builtin_prefetch(pages[p].values.scales);
      }
      Ints sums[R][kVectors] = {};
      accumulate<R>(sums, queries, width, keys, kPage, head_dim, prefetch);
      UNROLL for (int v = 0; v < kVectors; ++v) {
        const Floats scale = load<Floats>(pages[v * kLanes / kPage].keys.scales + v * kLanes % kPage);
        UNROLL for (int r = 0; r < R; ++r) {
          store(scores + r * stride + at + v * kLanes, to_floats(sums[r][v]) * scale * query_scales[r]);
        }
      }
    }
  }

  // Adds the values of `count` slots, which are whole pages, to results [R][width].
  template <int R>
  static INLINE void add_values(const Tile& tile, const Page* pages, const float* weights,
                                int64_t count, float* results) {
    const int64_t width = tile.a.width(), head_dim = tile.a.head_dim, stride = tile.stride();
    alignas(kCacheLine) float scaled[R][kRun];
    alignas(kCacheLine) int16_t levels[R][kRun];
    Floats maxima[R] = {};
    for (uint64_t at = 0; at < uint64_t(count); at += kLanes) {
      const Floats scale = load<Floats>(pages[at / kPage].values.scales + at % kPage);
      UNROLL for (int r = 0; r < R; ++r) {
        const Floats weight = load<Floats>(weights + r * stride + at);
        const Floats product = weight > 0 ? weight * scale : Floats{};  // A stale scale may be NaN.
        store(scaled[r] + at, product);
        maxima[r] = max(maxima[r], product);
      }
    }
    float scales[R];
    for (int r = 0; r < R; ++r) scales[r] = quantize(scaled[r], count, maxima[r], levels[r]);
    for (int64_t channel = 0; channel < head_dim; channel += kSpan) {
      Ints sums[R][kVectors] = {};
      for (int64_t page = 0; page < count / kPage; ++page) {
        const int8_t *values[kVectors], *prefetch[kSpanPages];
        UNROLL for (int v = 0; v < kVectors; ++v) {
          values[v] = pages[page].values.bytes + 2 * (channel + v * kLanes);
        }
        UNROLL for (int p = 0; p < kSpanPages; ++p) {
          prefetch[p] = pages[page + kPagesAhead].values.bytes + (channel + p * kPage) * kPage;
        }
        accumulate<R>(sums, levels[0] + page * kPage, kRun, values, width, kPage, prefetch);
      }
      UNROLL for (int r = 0; r < R; ++r) {
        UNROLL for (int v = 0; v < kVectors; ++v) {
          float* result = results + r * width + channel + v * kLanes;
          store(result, fmadd(to_floats(sums[r][v]), scales[r], load<Floats>(result)));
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
      query_scales[r] = quantize(results, width, queries + r * width);
    }
    const Page* pages = find_pages(tile);
    score<R>(tile, pages, queries, query_scales, scores);
    for (int page = 0; page < kPagesAhead; ++page) {
      for (int64_t at = 0; at < kPage * width; at += kCacheLine) {
        __builtin_prefetch(pages[page].values.bytes + at);
      }
    }
    for (int r = 0; r < R; ++r) totals[r] = softmax_weights(tile, r, scores + r * stride);

    std::fill_n(results, R * width, 0.0f);
    const int64_t end = ceil_div(tile.length, kPage) * kPage;
    for (int64_t from = 0, to; from < end; from = to) {
      to = std::min(end, from + kRun - (tile.origin + from) % kRun);
      add_values<R>(tile, pages + from / kPage, scores + from, to - from, results);
    }
    for (int r = 0; r < R; ++r) {
      for (int64_t channel = 0; channel < width; channel += kLanes) {
        tile.store_result(r, channel, load<Floats>(results + r * width + channel) / totals[r]);
      }
    }
  }
};

}  // namespace jetllama::attention_detail

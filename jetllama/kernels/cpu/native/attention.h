// RoPE, the cache write and causal attention over pages, with an optional window and cap.
//
// For each KV head a page holds keys [width][kPage], so that one vector spans tokens, and then
// values [kPage][width], so that one vector spans channels. `width` is head_dim padded with zeros.
// In int8 pages, each of the two is followed by its kPage float32 scales.
#pragma once

#include <cmath>

#include "thread_pool.h"

namespace jetllama {

constexpr int kPage = 16, kHeadMultiple = 64;
constexpr int64_t kNoWindow = 0;
constexpr float kNoCap = 0;

struct Attention {
  const float* qkv;       // [tokens, heads + 2 * kv_heads, head_dim]
  const float* rotation;  // [tokens, head_dim]: cosines, then sines
  const int32_t *starts, *lengths, *table;
  void* values;  // [pages, kv_heads, 2, ...]
  float* out;    // [tokens, heads, head_dim]
  int64_t tokens, sequences, table_width, pages, heads, kv_heads, head_dim;
  int64_t window;  // How many positions a token sees, its own among them, or kNoWindow.
  float softcap;   // Scores become softcap * tanh(score / softcap), unless this is kNoCap.

  // The earliest position that the token at `position` sees.
  int64_t oldest(int64_t position) const {
    return window == kNoWindow ? 0 : std::max<int64_t>(0, position - window + 1);
  }

  int64_t width() const { return ceil_div(head_dim, kHeadMultiple) * kHeadMultiple; }

  const int32_t* page_ids(int64_t sequence) const { return table + sequence * table_width; }

  // The index of the keys that hold slot `at` of the pages `ids`; its values come next.
  int64_t half(const int32_t* ids, int64_t head, uint64_t at) const {
    return (ids[at / kPage] * kv_heads + head) * 2;
  }

  template <class T>
  T* page(int64_t half) const {
    return static_cast<T*>(values) + half * kPage * (width() + (sizeof(T) == 1) * sizeof(float));
  }

  float* scales(int64_t half) const {
    return reinterpret_cast<float*>(page<int8_t>(half) + kPage * width());
  }

  const float* input(int64_t token, int64_t head) const {
    return qkv + (token * (heads + 2 * kv_heads) + head) * head_dim;
  }

  void rotate(int64_t token, int64_t head, float scale, float* __restrict to) const {
    const int64_t pairs = head_dim / 2;
    const float *x = input(token, head), *cos = rotation + token * head_dim, *sin = cos + pairs;
    for (int64_t i = 0; i < pairs; ++i) {
      to[i] = (x[i] * cos[i] - x[pairs + i] * sin[i]) * scale;
      to[pairs + i] = (x[pairs + i] * cos[i] + x[i] * sin[i]) * scale;
    }
    std::fill(to + head_dim, to + width(), 0.0f);
  }

  // Whether every page that will be touched is in the pool. Those before a window are not touched.
  bool in_bounds() const {
    if (starts[0] != 0 || window < 0) return false;
    for (int64_t s = 0; s < sequences; ++s) {
      const int64_t count = int64_t{starts[s + 1]} - starts[s];
      if (count < 0 || starts[s + 1] > tokens) return false;
      if (count == 0) continue;
      if (lengths[s] < count || lengths[s] > table_width * kPage) return false;
      const int32_t* row = page_ids(s);
      const int64_t first_page = oldest(lengths[s] - count) / kPage;
      auto [low, high] = std::minmax_element(row + first_page, row + ceil_div(lengths[s], kPage));
      if (*low < 0 || *high >= pages) return false;
    }
    return true;
  }
};

namespace attention_detail {

constexpr int kVectors = kAttentionVectors, kSpan = kVectors * kLanes;

// Each encode returns the scale that restores x.
inline float encode(const float* x, int64_t count, float* to) {
  std::copy_n(x, count, to);
  return 1;
}

inline float encode(const float* x, int64_t count, uint16_t* bfloat16) {
  for (int64_t i = 0; i < count; ++i) {
    const uint32_t bits = load<uint32_t>(x + i);
    bfloat16[i] = (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
  }
  return 1;
}

inline float encode(const float* x, int64_t count, int8_t* to) {
  Floats peaks = splat(1e-30f);
  for (int64_t i = 0; i < count; i += kLanes) peaks = max(peaks, magnitude(load<Floats>(x + i)));
  const float scale = max_lane(peaks) / 127;
  for (int64_t i = 0; i < count; i += kLanes) narrow(to + i, nearest(load<Floats>(x + i) / scale));
  return scale;
}

template <class T>
void write(const Attention& a, int64_t sequence, int64_t head) {
  const int64_t width = a.width(), end = a.starts[sequence + 1];
  float* row = scratch<float>(2 * width);
  T* key = reinterpret_cast<T*>(row + width);
  for (int64_t token = a.starts[sequence]; token < end; ++token) {
    const int64_t position = a.lengths[sequence] - (end - token), slot = position % kPage;
    const int64_t half = a.half(a.page_ids(sequence), head, position);
    T* page = a.page<T>(half);
    a.rotate(token, a.heads + head, 1, row);
    const float key_scale = encode(row, width, key);
    for (int64_t d = 0; d < width; ++d) page[d * kPage + slot] = key[d];
    std::copy_n(a.input(token, a.heads + a.kv_heads + head), a.head_dim, row);
    const float value_scale = encode(row, width, a.page<T>(half + 1) + slot * width);
    if constexpr (sizeof(T) == 1) {
      a.scales(half)[slot] = key_scale;
      a.scales(half + 1)[slot] = value_scale;
    }
  }
}

// sums[r][v] += the sum over i of left[r][i] * right[v][i], where right[v][i] is a vector.
template <int R, class T>
INLINE void accumulate(Floats (&sums)[R][kVectors], const float* left, int64_t left_stride,
                       const T* const (&right)[kVectors], int64_t right_stride, int64_t count,
                       const T* const (&upcoming)[kVectors]) {
  for (int64_t i = 0; i < count; ++i) {
    UNROLL for (int v = 0; v < kVectors; ++v) {
      const Floats column = load_floats(right[v] + i * right_stride);
      UNROLL for (int r = 0; r < R; ++r) sums[r][v] += column * left[r * left_stride + i];
    }
    __builtin_prefetch(upcoming[i % kVectors] + i * right_stride);
  }
}

// Squeezes the first `count` scores, and the rest of their last vector, into (-softcap, softcap).
inline void cap(float* scores, int64_t count, float softcap) {
  const float inverse = 1 / softcap;
  for (int64_t i = 0; i < count; i += kLanes) {
    store(scores + i, softcap * hyperbolic_tangent(load<Floats>(scores + i) * inverse));
  }
}

// Turns scores[skipped:seen] into unnormalised weights, zeroes the rest of the `count`, and
// returns the weights' sum.
inline float soften(float* scores, int64_t skipped, int64_t seen, int64_t count) {
  const int64_t end = ceil_div(seen, kLanes) * kLanes;
  std::fill(scores, scores + skipped, -INFINITY);
  std::fill(scores + seen, scores + end, -INFINITY);
  Floats peaks = splat(-INFINITY), sums{};
  for (int64_t i = 0; i < end; i += kLanes) peaks = max(peaks, load<Floats>(scores + i));
  const float peak = max_lane(peaks);
  for (int64_t i = 0; i < end; i += kLanes) {
    const Floats gap = load<Floats>(scores + i) - peak;
    const Floats weights = gap < -60.0f ? Floats{} : exponential(gap);  // No slow subnormals.
    store(scores + i, weights);
    sums += weights;
  }
  std::fill(scores + end, scores + count, 0.0f);
  return sum_lanes(sums);
}

// R queries of one KV head, from the `first` of its sequence's (token, query head) pairs.
template <class T, int R>
void attend(const Attention& a, int64_t sequence, int64_t head, int64_t first) {
  constexpr bool kScaled = sizeof(T) == 1;
  const int64_t width = a.width(), group = a.heads / a.kv_heads, start = a.starts[sequence];
  const int64_t before = a.lengths[sequence] - (a.starts[sequence + 1] - start);
  auto position = [&](int r) { return before + (first + r) / group; };
  // Slots are counted from `origin`, the start of the first page that any of the queries sees.
  const int64_t origin = a.oldest(position(0)) / kPage * kPage;
  auto skipped = [&](int r) { return a.oldest(position(r)) - origin; };
  auto seen = [&](int r) { return position(r) + 1 - origin; };
  const int64_t length = seen(R - 1);
  const int64_t padded = ceil_div(length, kSpan) * kSpan, stride = padded + kPage;
  float* queries = scratch<float>(R * (width + stride));
  float* scores = queries + R * width;
  const int32_t* ids = a.page_ids(sequence) + origin / kPage;
  auto half = [&](int64_t at) { return a.half(ids, head, std::min(at, length - 1)); };
  auto page = [&](int64_t index) { return a.page<const T>(index); };
  auto token = [&](int r) { return start + (first + r) / group; };
  auto query_head = [&](int r) { return head * group + (first + r) % group; };

  for (int r = 0; r < R; ++r) {
    a.rotate(token(r), query_head(r), 1 / std::sqrt(float(a.head_dim)), queries + r * width);
  }
  for (int64_t at = 0; at < length; at += kSpan) {
    const T *keys[kVectors], *upcoming[kVectors];
    UNROLL for (int v = 0; v < kVectors; ++v) {
      keys[v] = page(half(at + v * kLanes)) + (at + v * kLanes) % kPage;
      const int64_t next = at + kSpan + v * kLanes;
      upcoming[v] = page(next < length ? half(next) : half(v * kLanes) + 1);
      if constexpr (kScaled) {
        __builtin_prefetch(a.scales(half(next)));
        __builtin_prefetch(a.scales(half(next) + 1));
      }
    }
    Floats sums[R][kVectors] = {};
    accumulate<R>(sums, queries, width, keys, kPage, a.head_dim, upcoming);
    UNROLL for (int v = 0; v < kVectors; ++v) {
      const int64_t column = at + v * kLanes;
      Floats scale = splat(1.0f);
      if constexpr (kScaled) scale = load<Floats>(a.scales(half(column)) + column % kPage);
      UNROLL for (int r = 0; r < R; ++r) store(scores + r * stride + column, sums[r][v] * scale);
    }
  }

  float totals[R];
  for (int r = 0; r < R; ++r) {
    if (a.softcap != kNoCap) cap(scores + r * stride, seen(r), a.softcap);
    totals[r] = soften(scores + r * stride, skipped(r), seen(r), padded);
  }
  for (int64_t at = 0; kScaled && at < length; at += kLanes) {
    const Floats scale = load<Floats>(a.scales(half(at) + 1) + at % kPage);
    UNROLL for (int r = 0; r < R; ++r) {
      store(scores + r * stride + at, load<Floats>(scores + r * stride + at) * scale);
    }
  }

  for (int64_t channel = 0; channel < a.head_dim; channel += kSpan) {
    Floats sums[R][kVectors] = {};
    // Slots before the window or past the end may hold NaN, so they are never read.
    for (int64_t at = 0, slot = skipped(0); at < length; at += kPage, slot = 0) {
      const T *values[kVectors], *upcoming[kVectors];
      UNROLL for (int v = 0; v < kVectors; ++v) {
        values[v] = page(half(at) + 1) + slot * width + channel + v * kLanes;
        upcoming[v] = page(half(at + 4 * kPage) + 1) + channel;
      }
      const int64_t count = std::min<int64_t>(kPage, length - at) - slot;
      accumulate<R>(sums, scores + at + slot, stride, values, width, count, upcoming);
    }
    UNROLL for (int r = 0; r < R; ++r) {
      float* out = a.out + (token(r) * a.heads + query_head(r)) * a.head_dim;
      UNROLL for (int v = 0; v < kVectors; ++v) {
        const int64_t at = channel + v * kLanes;
        if (at < a.head_dim) store_first(out + at, sums[r][v] / totals[r], a.head_dim - at);
      }
    }
  }
}

}  // namespace attention_detail

// Every write lands before any read, so a sequence may read pages that this batch fills.
template <class T>
void attention(const Attention& a) {
  using namespace attention_detail;
  struct Item { int64_t sequence, head, first, rows; };
  std::vector<Item> writes, reads;
  for (int64_t s = 0; s < a.sequences; ++s) {
    const int64_t rows = (a.starts[s + 1] - a.starts[s]) * (a.heads / a.kv_heads);
    for (int64_t head = 0; rows > 0 && head < a.kv_heads; ++head) {
      writes.push_back({s, head, 0, rows});
      for (int64_t first = 0; first < rows; first += kRows) {
        reads.push_back({s, head, first, std::min<int64_t>(kRows, rows - first)});
      }
    }
  }
  parallel_for(writes.size(), [&](int64_t i) { write<T>(a, writes[i].sequence, writes[i].head); });
  parallel_for(reads.size(), [&](int64_t i) {
    const Item& item = reads[i];
    with_constant<kRows>(item.rows, [&](auto rows) {
      attend<T, rows()>(a, item.sequence, item.head, item.first);
    });
  });
  const int64_t row = a.heads * a.head_dim;
  std::fill(a.out + a.starts[a.sequences] * row, a.out + a.tokens * row, 0.0f);
}

}  // namespace jetllama

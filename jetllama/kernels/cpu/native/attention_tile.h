// What float and int8 attention share: the call's arguments, a tile of queries, and the softmax.
//
// For each KV head a page holds keys [width][kPage], so that one vector spans tokens, and then
// values [kPage][width], so that one vector spans channels. `width` is head_dim padded with zeros.
// The keys and the values are the two *halves* of the page. In int8 pages, a half has its rows
// interleaved in pairs, and is followed by kPage scales.
#pragma once

#include <cmath>
#include <limits>

#include "thread_pool.h"

namespace jetllama {

constexpr int kPage = 16, kHeadMultiple = 64;
constexpr int64_t kNoWindow = 0;
constexpr float kNoSoftcap = 0;

struct Attention {
  const float* qkv;       // [tokens, heads + 2 * kv_heads, head_dim]
  const float* rotation;  // [tokens, head_dim]: cosines, then sines
  const int32_t *starts, *lengths, *table;
  void* values;  // [pages, kv_heads, 2, ...]
  float* out;    // [tokens, heads, head_dim]
  int64_t tokens, sequences, table_width, pages, heads, kv_heads, head_dim;
  int64_t window;  // How many positions a token sees, its own among them, or kNoWindow.
  float softcap;   // Scores become softcap * tanh(score / softcap), unless this is kNoSoftcap.
  int64_t chunk = kNoWindow;     // If set, a token sees no position before its last multiple.
  const float* sinks = nullptr;  // [heads]: if set, each softmax has one more score, with no value.
  bool writes = true;            // Or else another layer has cached the keys and values.
  const int32_t* ahead = nullptr;  // [tokens]: if set, how many later tokens each one also sees.

  // The earliest position that the token at `position` sees.
  int64_t window_start(int64_t position) const {
    if (chunk != kNoWindow) return position / chunk * chunk;
    return window == kNoWindow ? 0 : std::max<int64_t>(0, position - window + 1);
  }

  int64_t width() const { return ceil_div(head_dim, kHeadMultiple) * kHeadMultiple; }

  const int32_t* page_ids(int64_t sequence) const { return table + sequence * table_width; }

  // The index of the half with the key of slot `at` in the pages `ids`. The next has its value.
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

  // Whether every page that will be touched is in the KV cache. Pages before a window are not
  // touched.
  bool in_bounds() const {
    if (starts[0] != 0 || window < 0 || chunk < 0) return false;
    for (int64_t s = 0; s < sequences; ++s) {
      const int64_t count = int64_t{starts[s + 1]} - starts[s];
      if (count < 0 || starts[s + 1] > tokens) return false;
      if (count == 0) continue;
      if (lengths[s] < count || lengths[s] > table_width * kPage) return false;
      const int32_t* row = page_ids(s);
      const int64_t first_page = window_start(lengths[s] - count) / kPage;
      auto [low, high] = std::minmax_element(row + first_page, row + ceil_div(lengths[s], kPage));
      if (*low < 0 || *high >= pages) return false;
    }
    return true;
  }
};

namespace attention_detail {

constexpr int kVectors = kAttentionVectors, kSpan = kVectors * kLanes;

// `rows` queries of one KV head, from the `first` of its sequence's (token, query head) pairs.
//
// Slots are counted from `origin`, the start of the first page that any of the queries sees.
struct Tile {
  const Attention& a;
  int64_t head, first, group, start, total, cached, origin, length, padded;
  const int32_t* ids;

  Tile(const Attention& a, int64_t sequence, int64_t head, int64_t first, int rows)
      : a(a),
        head(head),
        first(first),
        group(a.heads / a.kv_heads),
        start(a.starts[sequence]),
        total(a.lengths[sequence]),
        cached(total - (a.starts[sequence + 1] - start)),
        origin(a.window_start(position(0)) / kPage * kPage),
        length(visible_end(rows - 1)),
        padded(ceil_div(length, kSpan) * kSpan),
        ids(a.page_ids(sequence) + origin / kPage) {}

  int64_t position(int r) const { return cached + (first + r) / group; }
  int64_t visible_begin(int r) const { return a.window_start(position(r)) - origin; }
  int64_t visible_end(int r) const {
    return std::min(total, position(r) + 1 + (a.ahead ? a.ahead[token(r)] : 0)) - origin;
  }
  int64_t token(int r) const { return start + (first + r) / group; }
  int64_t query_head(int r) const { return head * group + (first + r) % group; }
  int64_t half(int64_t slot) const { return a.half(ids, head, std::min(slot, length - 1)); }
  int64_t stride() const { return padded + kPage; }  // The distance between rows of scores.

  void load_query(int r, float* to) const {
    a.rotate(token(r), query_head(r), 1 / std::sqrt(float(a.head_dim)), to);
  }

  void store_result(int r, int64_t channel, Floats result) const {
    float* out = a.out + (token(r) * a.heads + query_head(r)) * a.head_dim;
    if (channel < a.head_dim) store_first(out + channel, result, a.head_dim - channel);
  }
};

// Soft-caps the first `count` scores, and the rest of their last vector.
inline void apply_softcap(float* scores, int64_t count, float softcap) {
  const float inverse = 1 / softcap;
  for (int64_t i = 0; i < count; i += kLanes) {
    store(scores + i, softcap * hyperbolic_tangent(load<Floats>(scores + i) * inverse));
  }
}

// Turns scores[visible_begin:visible_end] into unnormalised weights, zeroes the rest of the
// `count`, and returns the weights' sum. That includes the weight of the `sink`, if there is one.
inline float softmax_weights(float* scores, int64_t visible_begin, int64_t visible_end,
                             int64_t count, const float* sink) {
  const int64_t end = ceil_div(visible_end, kLanes) * kLanes;
  std::fill(scores, scores + visible_begin, -INFINITY);
  std::fill(scores + visible_end, scores + end, -INFINITY);
  Floats maxima = splat(-INFINITY), sums{};
  // Reading from both ends halves the chain of dependent `max` instructions.
  for (int64_t i = 0; i < end; i += 2 * kLanes) {
    maxima = max(maxima,
                 max(load<Floats>(scores + i / 2), load<Floats>(scores + end - kLanes - i / 2)));
  }
  const float maximum = max_lane(maxima);
  for (int64_t i = 0; i < end; i += kLanes) {
    const Floats weights = softmax_weight(load<Floats>(scores + i) - maximum);
    store(scores + i, weights);
    sums += weights;
  }
  std::fill(scores + end, scores + count, 0.0f);
  return sum_lanes(sums) + (sink ? std::exp(*sink - maximum) : 0);
}

inline float softmax_weights(const Tile& tile, int r, float* scores) {
  if (tile.a.softcap != kNoSoftcap) apply_softcap(scores, tile.visible_end(r), tile.a.softcap);
  const float* sink = tile.a.sinks ? tile.a.sinks + tile.query_head(r) : nullptr;
  return softmax_weights(scores, tile.visible_begin(r), tile.visible_end(r), tile.padded, sink);
}

}  // namespace attention_detail
}  // namespace jetllama

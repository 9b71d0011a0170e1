// RoPE, the KV cache write and causal paged attention, with the options that `Attention` has.
#pragma once

#include "attention_floats.h"
#include "attention_integers.h"

namespace jetllama {
namespace attention_detail {

template <class Pages>
void write(const Attention& a, int64_t sequence, int64_t head) {
  const int64_t width = a.width(), end = a.starts[sequence + 1];
  float* key = scratch<float>(2 * width);
  float* value = key + width;
  std::fill_n(value, width, 0.0f);
  for (int64_t token = a.starts[sequence]; token < end; ++token) {
    const int64_t position = a.lengths[sequence] - (end - token);
    a.rotate(token, a.heads + head, 1, key);
    std::copy_n(a.input(token, a.heads + a.kv_heads + head), a.head_dim, value);
    Pages::write(a, a.half(a.page_ids(sequence), head, position), position % kPage, key, value);
  }
}

}  // namespace attention_detail

// Every write lands before any read, so a sequence may read pages that this batch fills.
template <class T>
void attention(const Attention& a) {
  using namespace attention_detail;
  using Pages = std::conditional_t<sizeof(T) == 1, IntegerPages, FloatPages<T>>;
  struct Item { int64_t sequence, head, first, rows; };
  std::vector<Item> writes, reads;
  for (int64_t s = 0; s < a.sequences; ++s) {
    const int64_t rows = (a.starts[s + 1] - a.starts[s]) * (a.heads / a.kv_heads);
    for (int64_t head = 0; rows > 0 && head < a.kv_heads; ++head) {
      if (a.writes) writes.push_back({s, head, 0, rows});
      for (int64_t first = 0; first < rows; first += kRows) {
        reads.push_back({s, head, first, std::min<int64_t>(kRows, rows - first)});
      }
    }
  }
  parallel_for(writes.size(), [&](int64_t i) { write<Pages>(a, writes[i].sequence, writes[i].head); });
  parallel_for(reads.size(), [&](int64_t i) {
    const Item& item = reads[i];
    with_constant<kRows>(item.rows, [&](auto rows) {
      Pages::template attend<rows()>(Tile(a, item.sequence, item.head, item.first, rows()));
    });
  });
  const int64_t row = a.heads * a.head_dim;
  std::fill(a.out + a.starts[a.sequences] * row, a.out + a.tokens * row, 0.0f);
}

}  // namespace jetllama

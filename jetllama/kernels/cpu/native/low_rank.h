// LoRA: applies each row's adapter to that row of x, and adds the result to y.
//
// Rows that share an adapter go through it together, so that its factors are read once.
#pragma once

#include "thread_pool.h"

namespace jetllama {

template <class T>
struct LowRank {
  const float* x;             // [rows, columns]
  float* y;                   // [rows, channels]
  const T* a;                 // [slots, projections, rank, columns]
  const T* b;                 // [slots, rank, channels]
  const int32_t* lora_slots;  // Each row's LoRA slot. A row with no valid slot is left alone.
  const int64_t* widths;      // The widths of the projections, which lie side by side in y.
  int64_t rows, columns, channels, slots, projections, rank;
};

namespace low_rank_detail {

constexpr int kTileRows = 4;
constexpr int kTileVectors = kLanes == 8 ? 2 : 4;  // AVX2 has half as many registers.
constexpr int64_t kPrefetchDistance = 4 << 10;

// Loads the first `count` values, and pads with zeros.
template <class T>
INLINE Floats load_some(const T* from, int64_t count) {
  if (count >= kLanes) return load_floats(from);
  T padded[kLanes] = {};
  if (count > 0) std::memcpy(padded, from, count * sizeof(T));
  return load_floats(padded);
}

// hidden[r][j] = x[rows[r]] . a[j], for the `a_rows` rows of a.
template <int R, class T>
INLINE void shrink(const LowRank<T>& m, const int32_t* rows, const T* a, int64_t a_rows,
                   float* hidden) {
  for (int64_t first = 0; first < a_rows; first += kTileVectors) {
    Floats sums[R][kTileVectors] = {};
    for (int64_t i = 0; i < m.columns; i += kLanes) {
      UNROLL for (int v = 0; v < kTileVectors; ++v) {
        const T* at = a + std::min(first + v, a_rows - 1) * m.columns + i;
        __builtin_prefetch(at + kTileVectors * m.columns);
        const Floats factor = load_some(at, m.columns - i);
        UNROLL for (int r = 0; r < R; ++r) {
          const Floats input = load_some(m.x + rows[r] * m.columns + i, m.columns - i);
          sums[r][v] = fmadd(factor, input, sums[r][v]);
        }
      }
    }
    UNROLL for (int v = 0; v < kTileVectors; ++v) {
      if (first + v >= a_rows) break;
      UNROLL for (int r = 0; r < R; ++r) hidden[r * a_rows + first + v] = sum_lanes(sums[r][v]);
    }
  }
}

// y[rows[r]][start:end] += hidden[r] @ b[:, start:end]. The rows of `hidden` are `stride` apart.
template <int R, class T>
INLINE void expand(const LowRank<T>& m, const int32_t* rows, const T* b, const float* hidden,
                   int64_t stride, int64_t start, int64_t end) {
  for (int64_t channel = start; channel < end; channel += kTileVectors * kLanes) {
    Floats sums[R][kTileVectors] = {};
    for (int64_t j = 0; j < m.rank; ++j) {
      UNROLL for (int v = 0; v < kTileVectors; ++v) {
        const int64_t at = channel + v * kLanes;
        __builtin_prefetch(b + j * m.channels + at + kPrefetchDistance / m.rank);
        const Floats factor = load_some(b + j * m.channels + at, end - at);
        UNROLL for (int r = 0; r < R; ++r) sums[r][v] = fmadd(factor, hidden[r * stride + j], sums[r][v]);
      }
    }
    UNROLL for (int v = 0; v < kTileVectors; ++v) {
      const int64_t at = channel + v * kLanes;
      UNROLL for (int r = 0; r < R; ++r) {
        float* y = m.y + rows[r] * m.channels + at;
        store_first(y, load_first(y, end - at) + sums[r][v], end - at);
      }
    }
  }
}

template <int R, class T>
void apply(const LowRank<T>& m, int64_t lora_slot, const int32_t* rows) {
  const int64_t a_rows = m.projections * m.rank;
  float* hidden = scratch<float>(R * a_rows);
  shrink<R>(m, rows, m.a + lora_slot * a_rows * m.columns, a_rows, hidden);
  const T* b = m.b + lora_slot * m.rank * m.channels;
  for (int64_t p = 0, start = 0; p < m.projections; start += m.widths[p++]) {
    expand<R>(m, rows, b, hidden + p * m.rank, a_rows, start, start + m.widths[p]);
  }
}

}  // namespace low_rank_detail

template <class T>
void add_low_rank(const LowRank<T>& m) {
  using namespace low_rank_detail;
  struct Item { int32_t lora_slot, count, rows[kTileRows]; };
  std::vector<Item> items;
  std::vector<int64_t> unfilled(m.slots, -1);  // Each LoRA slot's item that has room for a row.
  for (int32_t row = 0; row < m.rows; ++row) {
    const int32_t lora_slot = m.lora_slots[row];
    if (lora_slot < 0 || lora_slot >= m.slots) continue;
    if (unfilled[lora_slot] < 0) {
      unfilled[lora_slot] = items.size();
      items.push_back({lora_slot, 0, {}});
    }
    Item& item = items[unfilled[lora_slot]];
    item.rows[item.count++] = row;
    if (item.count == kTileRows) unfilled[lora_slot] = -1;
  }
  parallel_for(items.size(), [&](int64_t i) {
    const Item& item = items[i];
    with_constant<kTileRows>(item.count, [&](auto r) { apply<r()>(m, item.lora_slot, item.rows); });
  });
}

}  // namespace jetllama

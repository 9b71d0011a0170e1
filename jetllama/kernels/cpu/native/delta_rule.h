// The gated delta rule, a token at a time, so that a result does not depend on how a prompt is cut.
// kernels/delta_rule.py has the arithmetic, and the layout of a state.
#pragma once

#include <cmath>

#include "thread_pool.h"

namespace jetllama {

struct DeltaRule {
  const float* x;            // [tokens, channels]
  const float* gates;        // [tokens, 2 * value_heads]
  const float* convolution;  // [taps, channels]
  const float *log_rates, *step_biases;
  const int32_t *starts, *lengths, *table;
  float* states;  // [state_count, key_heads, state_rows, value_dim]
  float* out;     // [tokens, value_heads, value_dim]
  int64_t tokens, sequences, table_width, page_size, state_count, state_rows;
  int64_t key_heads, value_heads, key_dim, value_dim, taps;

  int64_t group() const { return value_heads / key_heads; }
  int64_t head_channels() const { return 2 * key_dim + group() * value_dim; }
  int64_t channels() const { return key_heads * head_channels(); }
  int64_t count(int64_t sequence) const { return int64_t{starts[sequence + 1]} - starts[sequence]; }

  // The state that the table names for the sequence's first `length` tokens.
  int64_t state_after(int64_t sequence, int64_t length) const {
    return table[sequence * table_width + (length - 1) / page_size];
  }

  float* state(int64_t index, int64_t head) const {
    return states + (index * key_heads + head) * state_rows * value_dim;
  }

  bool in_bounds() const {
    if (starts[0] != 0 || page_size < 1) return false;
    for (int64_t s = 0; s < sequences; ++s) {
      if (count(s) < 0 || starts[s + 1] > tokens) return false;
      if (count(s) == 0) continue;
      if (lengths[s] < count(s) || lengths[s] > table_width * page_size) return false;
      for (int64_t length : {lengths[s] - count(s), int64_t{lengths[s]}}) {
        if (length > 0 && uint64_t(state_after(s, length)) >= uint64_t(state_count)) return false;
      }
    }
    return true;
  }
};

namespace delta_rule_detail {

constexpr int kVectors = 4, kStrip = kVectors * kLanes;  // A strip of a memory's columns stays in L1.
constexpr float kUnitLengthEpsilon = 1e-6f;

// Copies a key head's query, key and values from a row of all the channels.
inline void gather_head(const DeltaRule& d, const float* row, int64_t head, float* to) {
  const int64_t values = d.group() * d.value_dim;
  to = std::copy_n(row + head * d.key_dim, d.key_dim, to);
  to = std::copy_n(row + (d.key_heads + head) * d.key_dim, d.key_dim, to);
  std::copy_n(row + 2 * d.key_heads * d.key_dim + head * values, values, to);
}

inline void scale_to_length(float* x, int64_t count, float length) {
  Floats squares{};
  for (int64_t i = 0; i < count; i += kLanes) {
    const Floats part = load_first(x + i, count - i);
    squares = fmadd(part, part, squares);
  }
  const float scale = length / std::sqrt(sum_lanes(squares) + kUnitLengthEpsilon);
  for (int64_t i = 0; i < count; ++i) x[i] *= scale;
}

// Returns the tokens' queries, keys and values [count][head_channels], and renews the `history`.
inline const float* convolve(const DeltaRule& d, int64_t sequence, int64_t head, float* history) {
  const int64_t width = d.head_channels(), count = d.count(sequence), past = d.taps - 1;
  float* const taps = scratch<float>((d.taps + past + count) * width);
  float* const rows = taps + d.taps * width;
  for (int64_t tap = 0; tap < d.taps; ++tap) gather_head(d, d.convolution + tap * d.channels(), head, taps + tap * width);
  std::copy_n(history, past * width, rows);
  for (int64_t t = 0; t < count; ++t) {
    gather_head(d, d.x + (d.starts[sequence] + t) * d.channels(), head, rows + (past + t) * width);
  }
  std::copy_n(rows + count * width, past * width, history);
  for (float* row = rows; row < rows + count * width; row += width) {  // It replaces its oldest input.
    for (int64_t i = 0; i < width; i += kLanes) {
      Floats sum{};
      for (int64_t at = i; at < d.taps * width; at += width) {
        sum = fmadd(load_first(taps + at, width - i), load_first(row + at, width - i), sum);
      }
      store_first(row + i, sum / (1.0f + exponential(-sum)), width - i);
    }
    scale_to_length(row, d.key_dim, 1 / std::sqrt(float(d.key_dim)));
    scale_to_length(row + d.key_dim, d.key_dim, 1);
  }
  return rows;
}

struct Token {
  const float *query, *key, *value;
  float decay, strength;
  float* result;
};

// Takes a token into the `width` columns of a memory that start at `column`.
INLINE void remember(const DeltaRule& d, const Token& token, float* memory, int64_t column, int64_t width) {
  const int64_t rows = d.key_dim, stride = d.value_dim;
  auto part = [&](const float* row, int v) {
    return v * kLanes < width ? load_first(row + column + v * kLanes, width - v * kLanes) : Floats{};
  };
  auto store_part = [&](float* row, int v, Floats x) {
    if (v * kLanes < width) store_first(row + column + v * kLanes, x, width - v * kLanes);
  };
  Floats added[kVectors] = {}, results[kVectors] = {};
  for (int64_t i = 0; i < rows; ++i) {
    UNROLL for (int v = 0; v < kVectors; ++v) added[v] = fmadd(part(memory + i * stride, v), token.key[i], added[v]);
  }
  UNROLL for (int v = 0; v < kVectors; ++v) added[v] = (part(token.value, v) - added[v] * token.decay) * token.strength;
  for (int64_t i = 0; i < rows; ++i) {
    const float key = token.key[i], query = token.query[i];
    UNROLL for (int v = 0; v < kVectors; ++v) {
      const Floats updated = fmadd(added[v], key, part(memory + i * stride, v) * token.decay);
      store_part(memory + i * stride, v, updated);
      results[v] = fmadd(updated, query, results[v]);
    }
  }
  UNROLL for (int v = 0; v < kVectors; ++v) store_part(token.result, v, results[v]);
}

// A decay that is this strong leaves nothing, and a stronger one would make slow subnormals.
inline float decay(float log_rate, float step) {
  const float softplus = step > 20 ? step : std::log1p(std::exp(step)), exponent = std::exp(log_rate) * softplus;
  return exponent > 40 ? 0 : std::exp(-exponent);
}

inline void advance(const DeltaRule& d, int64_t sequence, int64_t head) {
  const int64_t count = d.count(sequence), cached = d.lengths[sequence] - count;
  const int64_t size = d.state_rows * d.value_dim, memory_size = d.key_dim * d.value_dim;
  float* const state = d.state(d.state_after(sequence, cached + count), head);
  if (cached == 0) {
    std::fill_n(state, size, 0.0f);
  } else if (const float* source = d.state(d.state_after(sequence, cached), head); source != state) {
    std::copy_n(source, size, state);
  } else {  // Memory gives it faster in order than by strips.
    for (int64_t i = 0; i < size; i += kCacheLine / sizeof(float)) __builtin_prefetch(state + i, 1, 2);
  }
  const float* const mixed = convolve(d, sequence, head, state + d.group() * memory_size);
  Token* const tokens = scratch<Token>(count);
  for (int64_t member = 0; member < d.group(); ++member) {
    const int64_t value_head = head * d.group() + member;
    for (int64_t t = 0; t < count; ++t) {
      const int64_t at = d.starts[sequence] + t;
      const float *row = mixed + t * d.head_channels(), *gates = d.gates + at * 2 * d.value_heads + value_head;
      tokens[t] = {row, row + d.key_dim, row + 2 * d.key_dim + member * d.value_dim,
                   decay(d.log_rates[value_head], gates[d.value_heads] + d.step_biases[value_head]),
                   1 / (1 + std::exp(-gates[0])), d.out + (at * d.value_heads + value_head) * d.value_dim};
    }
    float* const memory = state + member * memory_size;
    for (int64_t column = 0; column < d.value_dim; column += kStrip) {
      for (const Token* token = tokens; token < tokens + count; ++token) {
        if (d.value_dim - column >= kStrip) {
          remember(d, *token, memory, column, kStrip);  // With a constant width, it has no branches.
        } else {
          remember(d, *token, memory, column, d.value_dim - column);
        }
      }
    }
  }
}

}  // namespace delta_rule_detail

inline void delta_rule(const DeltaRule& d) {
  parallel_for(d.sequences * d.key_heads, [&](int64_t item) {
    const int64_t sequence = item % d.sequences;
    if (d.count(sequence) > 0) delta_rule_detail::advance(d, sequence, item / d.sequences);
  });
  const int64_t row = d.value_heads * d.value_dim;
  std::fill(d.out + d.starts[d.sequences] * row, d.out + d.tokens * row, 0.0f);
}

}  // namespace jetllama

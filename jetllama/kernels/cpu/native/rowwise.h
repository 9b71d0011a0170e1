// Row sums, norms and activations. They are not left to XLA, so that they share the kernels'
// threads, compile instantly, and sum in one order whatever the batch's size.
#pragma once

#include <cmath>

#include "thread_pool.h"

namespace jetllama {

inline void rms_norm(const float* x, const float* gain, float* out, int64_t rows, int64_t width,
                     float epsilon) {
  parallel_rows(rows, [&](int64_t row) {
    const float* in = x + row * width;
    Floats squares{};
    for (int64_t i = 0; i < width; i += kLanes) {
      Floats value = load_first(in + i, width - i);
      squares = fmadd(value, value, squares);
    }
    const float scale = 1 / std::sqrt(sum_lanes(squares) / width + epsilon);
    for (int64_t i = 0; i < width; ++i) out[row * width + i] = in[i] * scale * gain[i];
  });
}

// The norm of x, or of x + residual. `residual` and `bias` may be null.
inline void layer_norm(const float* x, const float* residual, const float* gain, const float* bias,
                       float* out, int64_t rows, int64_t width, float epsilon) {
  parallel_rows(rows, [&](int64_t row) {
    float* const own = out + row * width;
    Floats sums{}, squares{};
    for (int64_t i = 0; i < width; i += kLanes) {
      Floats value = load_first(x + row * width + i, width - i);
      if (residual) value += load_first(residual + row * width + i, width - i);
      store_first(own + i, value, width - i);
      sums += value;
    }
    const float mean = sum_lanes(sums) / width;
    for (int64_t i = 0; i < width; ++i) own[i] -= mean;
    for (int64_t i = 0; i < width; i += kLanes) {
      const Floats value = load_first(own + i, width - i);
      squares = fmadd(value, value, squares);
    }
    const float scale = 1 / std::sqrt(sum_lanes(squares) / width + epsilon);
    for (int64_t i = 0; i < width; ++i) own[i] = own[i] * scale * gain[i] + (bias ? bias[i] : 0);
  });
}

inline void row_sums(const float* x, float* out, int64_t rows, int64_t width) {
  parallel_rows(rows, [&](int64_t row) {
    const float* in = x + row * width;
    Floats sums{};
    for (int64_t i = 0; i < width; i += kLanes) sums += load_first(in + i, width - i);
    out[row] = sum_lanes(sums);
  });
}

// The order is that of ACTIVATIONS in backend.py.
enum class Activation { kNone, kSilu, kGelu, kGeluTanh };

// The normal distribution's CDF, to 1e-7, by Abramowitz and Stegun's 26.2.17.
INLINE Floats normal_cdf(Floats x) {
  const Floats distance = min(splat(9.0f), magnitude(x));  // Any farther would make slow subnormals.
  const Floats t = 1.0f / fmadd(distance, 0.2316419f, splat(1.0f));
  const Floats series = polynomial(t, 1.330274429f, -1.821255978f, 1.781477937f, -0.356563782f, 0.319381530f);
  const Floats tail = 0.398942280f * t * series * exponential(-0.5f * distance * distance);
  return x > 0 ? 1.0f - tail : tail;
}

// The activation of x, times `factor`.
INLINE Floats activate(Activation activation, Floats x, Floats factor) {
  if (activation == Activation::kSilu) return x * factor / (1.0f + exponential(-x));
  if (activation == Activation::kGelu) return x * factor * normal_cdf(x);
  // (1 + tanh(u)) / 2 is the sigmoid of 2u.
  const Floats twice = x * fmadd(x * x, 0.0713548163f, splat(1.59576912f));
  return x * factor / (1.0f + exponential(min(splat(40.0f), -twice)));
}

// If `gated`, x is `width` gates and then `width` values.
inline void activate_row(Activation activation, bool gated, const float* x, float* out, int64_t width) {
  for (int64_t i = 0; i < width; i += kLanes) {
    const Floats factor = gated ? load_first(x + width + i, width - i) : splat(1.0f);
    store_first(out + i, activate(activation, load_first(x + i, width - i), factor), width - i);
  }
}

inline void swiglu(const float* x, float* out, int64_t rows, int64_t width) {
  parallel_rows(rows, [&](int64_t row) {
    activate_row(Activation::kSilu, true, x + row * 2 * width, out + row * width, width);
  });
}

}  // namespace jetllama

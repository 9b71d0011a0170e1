// Row sums, RMSNorm and SwiGLU. They are not left to XLA, so that they share the kernels' threads,
// compile instantly, and sum in one order whatever the batch's size.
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

inline void row_sums(const float* x, float* out, int64_t rows, int64_t width) {
  parallel_rows(rows, [&](int64_t row) {
    const float* in = x + row * width;
    Floats sums{};
    for (int64_t i = 0; i < width; i += kLanes) sums += load_first(in + i, width - i);
    out[row] = sum_lanes(sums);
  });
}

// x is `width` gates and then `width` values.
inline void swiglu_row(const float* x, float* out, int64_t width) {
  for (int64_t i = 0; i < width; i += kLanes) {
    Floats gate = load_first(x + i, width - i), up = load_first(x + width + i, width - i);
    store_first(out + i, gate * up / (1.0f + exponential(-gate)), width - i);
  }
}

inline void swiglu(const float* x, float* out, int64_t rows, int64_t width) {
  parallel_rows(rows, [&](int64_t row) { swiglu_row(x + row * 2 * width, out + row * width, width); });
}

}  // namespace jetllama

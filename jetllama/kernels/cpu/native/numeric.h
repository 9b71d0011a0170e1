// Arithmetic that the kernels share, written once over simd.h.
#pragma once

#include <algorithm>
#include <type_traits>
#include <vector>

#include "simd.h"

namespace jetllama {

constexpr int kCacheLine = 64;

constexpr int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }

// Loads the first `count` floats, and pads with zeros.
INLINE Floats load_first(const float* from, int64_t count) {
  if (count >= kLanes) return load<Floats>(from);
  Floats x{};
  if (count > 0) std::memcpy(&x, from, count * sizeof(float));
  return x;
}

INLINE void store_first(float* to, Floats x, int64_t count) {
  if (count >= kLanes) return store(to, x);
  Floats copy = x;
  if (count > 0) std::memcpy(to, &copy, count * sizeof(float));
}

INLINE Floats load_floats(const float* p) { return load<Floats>(p); }
INLINE Floats load_floats(const BFloat16Bits* p) { return (Floats)(widen(p) << 16); }

INLINE Floats fmadd(Floats a, float b, Floats c) { return fmadd(a, splat(b), c); }

// Evaluates a polynomial by Horner's rule, from the highest power's coefficient down.
template <class... Lower>
INLINE Floats polynomial(Floats x, float highest, Lower... lower) {
  Floats sum = splat(highest);
  ((sum = fmadd(sum, x, splat(lower))), ...);
  return sum;
}

INLINE Floats magnitude(Floats x) { return (Floats)((Words)x & 0x7fffffffu); }

// Rounds |x| < 2^22 to the nearest integer, ties to even. Adding 1.5 * 2^23 leaves that integer in
// the low bits.
INLINE Ints nearest(Floats x) { return (Ints)((Words)(x + 12582912.0f) - 0x4b400000u); }

// e^x as 2^n * e^r with |r| <= ln(2) / 2. Saturates near the ends of float's range.
INLINE Floats exponential(Floats x) {
  x = min(splat(87.0f), max(splat(-87.0f), x));
  Ints n = nearest(x * 1.44269504f);
  Floats r = fmadd(to_floats(n), 2.12194440e-4f, fmadd(to_floats(n), -0.693359375f, x));
  Floats series = polynomial(r, 1.0f / 720, 1.0f / 120, 1.0f / 24, 1.0f / 6, 0.5f, 1.0f, 1.0f);
  return series * (Floats)(((Words)n + 127) << 23);
}

// e^x for x <= 0, to a part in a million, in fewer steps than `exponential`. Below -60 it is 0,
// and so never a slow subnormal.
INLINE Floats softmax_weight(Floats x) {
  constexpr float kLog2E = 1.44269504f, kBiased = 12582912.0f + 127;  // See `nearest`.
  const Floats whole = fmadd(x, kLog2E, splat(kBiased)), fraction = fmadd(x, kLog2E, kBiased - whole);
  const Floats power =  // A least-squares fit of 2^fraction.
      polynomial(fraction, 0.00132186773f, 0.00967170722f, 0.0555089306f, 0.240222379f, 0.693146856f, 1.0f);
  return x < -60.0f ? Floats{} : power * (Floats)((Words)whole << 23);
}

// ln(x) for a normal x > 0, as n ln(2) + ln(m), where m is within a factor of sqrt(2) of 1.
INLINE Floats logarithm(Floats x) {
  const Ints n = ((Ints)x - 0x3f3504f3) >> 23;
  const Floats m = (Floats)((Words)x - ((Words)n << 23));
  const Floats z = (m - 1.0f) / (m + 1.0f);
  const Floats series = polynomial(z * z, 2.0f / 9, 2.0f / 7, 2.0f / 5, 2.0f / 3, 2.0f);
  return fmadd(to_floats(n), 0.693147181f, series * z);
}

// Each lane's own index: 0, 1, 2 and so on.
INLINE Ints lane_numbers() {
  Ints numbers;
  UNROLL for (int lane = 0; lane < kLanes; ++lane) numbers[lane] = lane;
  return numbers;
}

// Whether a comparison holds in any lane.
INLINE bool any(Ints holds) { return max_lane(holds ? splat(1.0f) : Floats{}) > 0; }

// tanh(x). Near zero 1 - 2 / (e^2x + 1) cancels to a few bits, so the series is used there.
INLINE Floats hyperbolic_tangent(Floats x) {
  const Floats series = polynomial(x * x, 62.0f / 2835, -17.0f / 315, 2.0f / 15, -1.0f / 3, 1.0f);
  // Beyond 10 the result is 1 in float32, and the quotient would go on to be a slow subnormal.
  const Floats far = 1.0f - 2.0f / (exponential(2.0f * min(splat(10.0f), x)) + 1.0f);
  return magnitude(x) < 0.25f ? series * x : far;
}

// Calls body with `rows` (1..Max) as a compile-time constant, so that a tile stays in registers.
template <int Max, class Body>
INLINE void with_constant(int rows, Body body) {
  if (rows == Max) return body(std::integral_constant<int, Max>{});
  if constexpr (Max > 1) with_constant<Max - 1>(rows, body);
}

// An uninitialised buffer of `count` values, valid until this thread next asks for one of type T.
template <class T>
T* scratch(size_t count) {
  struct alignas(kCacheLine) Line { char bytes[kCacheLine]; };
  thread_local std::vector<Line> lines;
  lines.resize(std::max<size_t>(lines.size(), ceil_div(count * sizeof(T), kCacheLine)));
  return reinterpret_cast<T*>(lines.data());
}

}  // namespace jetllama

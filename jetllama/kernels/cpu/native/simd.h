// The only code that differs by instruction set. The library is built once for each set.
#pragma once

#include <cstdint>
#include <cstring>

#if defined(__AVX2__)
#include <immintrin.h>
#elif defined(__ARM_FEATURE_DOTPROD)
#include <arm_neon.h>
#else
#error "build for AVX2, AVX-512, or NEON with dot product"
#endif

#define INLINE inline __attribute__((always_inline))
#define UNROLL _Pragma("GCC unroll 32")

namespace jetllama {

// A register tile is kRows rows by kMatmulVectors or kAttentionVectors vectors of kLanes lanes. A
// matmul in floats keeps one sum for each where integers need two, so its tile has kFloatRows.
#if defined(__AVX512BW__)
constexpr int kLanes = 16, kRows = 6, kFloatRows = 12, kMatmulVectors = 2, kAttentionVectors = 4;
#elif defined(__AVX2__)
constexpr int kLanes = 8, kRows = 6, kFloatRows = 6, kMatmulVectors = 2, kAttentionVectors = 2;
#else
constexpr int kLanes = 4, kRows = 4, kFloatRows = 4, kMatmulVectors = 4, kAttentionVectors = 4;
#endif

// A *wide tile* has one row, and reads kWidePanels panels of weights at once. AMD's processors read
// those streams fastest with hardware prefetching alone, and Intel's with software prefetching.
#if defined(__AVX2__)
constexpr int kWidePanels = 4;
INLINE bool hardware_prefetch_suffices() { return __builtin_cpu_is("amd"); }
#else
constexpr int kWidePanels = 1;
INLINE bool hardware_prefetch_suffices() { return false; }
#endif

typedef float Floats __attribute__((vector_size(4 * kLanes)));
typedef int32_t Ints __attribute__((vector_size(4 * kLanes)));
typedef uint32_t Words __attribute__((vector_size(4 * kLanes)));
typedef int16_t Shorts __attribute__((vector_size(4 * kLanes)));
typedef uint16_t UnsignedShorts __attribute__((vector_size(4 * kLanes)));

enum class BFloat16Bits : uint16_t {};
enum class Float16Bits : uint16_t {};

template <class T>
INLINE T load(const void* from) {
  T value;
  std::memcpy(&value, from, sizeof value);
  return value;
}
template <class T>
INLINE void store(void* to, T value) {
  std::memcpy(to, &value, sizeof value);
}
INLINE Floats splat(float x) { return x - Floats{}; }
INLINE Ints splat(int32_t x) { return x - Ints{}; }
INLINE Floats to_floats(Ints x) { return __builtin_convertvector(x, Floats); }

// Makes the compiler finish a value here, where it might reorder a tile's sums and spill them.
template <class Vector>
INLINE void keep_in_register(Vector& x) {
#if defined(__AVX2__)
  asm volatile("" : "+v"(x));
#else
  asm volatile("" : "+w"(x));
#endif
}

// Makes the compiler load values again, where it would keep them and run out of registers.
INLINE void forget_loads() { asm volatile("" ::: "memory"); }

// dot_bytes adds to each lane the products of its four levels w, from 0 to Largest, with four signed
// bytes of x. A run of calls begins with start_bytes and ends with finish_bytes, each of which
// takes the sum before the run. It is at most byte_run calls long.
// level_bias is by how much dot_bytes takes each level to be more than the weight that it stands for.
// dot_pairs adds to each lane the products of two signed 16-bit numbers.
#if defined(__AVX512VNNI__)
constexpr int byte_run(int) { return INT32_MAX; }
constexpr int level_bias(int, int zero) { return zero; }
INLINE Ints start_bytes(Ints sum) { return sum; }
INLINE Ints finish_bytes(Ints, Ints run) { return run; }
template <int Largest>
INLINE Ints dot_bytes(Ints run, Words w, Ints x) {
  // GCC 12 wraps the intrinsic in two register moves.
  asm("vpdpbusd %2, %1, %0" : "+v"(run) : "v"(w), "v"(x));
  return run;
}
INLINE Ints dot_pairs(Ints sum, Ints a, Ints b) {
  asm("vpdpwssd %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
  return sum;
}
#elif defined(__AVX2__)
// Each of these multiplies its arguments' elements, and adds neighbouring products.
#if defined(__AVX512BW__)
INLINE Shorts multiply_bytes(Words a, Ints b) { return (Shorts)_mm512_maddubs_epi16((__m512i)a, (__m512i)b); }
INLINE Ints multiply_shorts(Ints a, Ints b) { return (Ints)_mm512_madd_epi16((__m512i)a, (__m512i)b); }
#else
INLINE Shorts multiply_bytes(Words a, Ints b) { return (Shorts)_mm256_maddubs_epi16((__m256i)a, (__m256i)b); }
INLINE Ints multiply_shorts(Ints a, Ints b) { return (Ints)_mm256_madd_epi16((__m256i)a, (__m256i)b); }
#endif
// Each half of a lane sums its own products in 16 bits, which is too few for 8-bit levels.
constexpr int byte_run(int largest) { return INT16_MAX / (2 * largest * INT8_MAX); }
constexpr int level_bias(int, int zero) { return zero; }
INLINE Ints start_bytes(Ints) { return Ints{}; }
INLINE Ints finish_bytes(Ints sum, Ints run) { return sum + multiply_shorts(run, splat(0x00010001)); }
template <int Largest>
INLINE Ints dot_bytes(Ints run, Words w, Ints x) {
  run = (Ints)((Shorts)run + multiply_bytes(w, x));
  keep_in_register(run);
  return run;
}
INLINE Ints dot_pairs(Ints sum, Ints a, Ints b) {
  sum = (Ints)((Words)sum + (Words)multiply_shorts(a, b));
  keep_in_register(sum);
  return sum;
}
#else
// NEON multiplies signed bytes, so 8-bit levels first lose the 128 that was added to them.
constexpr int byte_run(int) { return INT32_MAX; }
constexpr int level_bias(int largest, int zero) { return largest > INT8_MAX ? 0 : zero; }
INLINE Ints start_bytes(Ints sum) { return sum; }
INLINE Ints finish_bytes(Ints, Ints run) { return run; }
template <int Largest>
INLINE Ints dot_bytes(Ints run, Words w, Ints x) {
  if constexpr (Largest > INT8_MAX) w ^= 0x80808080u;
  return (Ints)vdotq_s32((int32x4_t)run, (int8x16_t)w, (int8x16_t)x);
}
INLINE Ints dot_pairs(Ints sum, Ints a, Ints b) {
  const int16x8_t left = (int16x8_t)a, right = (int16x8_t)b;
  const int32x4_t low = vmull_s16(vget_low_s16(left), vget_low_s16(right));
  return sum + (Ints)vpaddq_s32(low, vmull_high_s16(left, right));
}
#endif

// widen_pairs sign-extends bytes to the 16-bit numbers that dot_pairs takes.
// look_up_bytes replaces each byte, which is under 16, by that entry of the table.
// halves_to_floats reads the float16 in the low half of each word.
// fmadd is a * b + c, rounded once. The compiler is told not to fuse on its own: it would choose
// differently for tiles of different sizes, and a row's result would then depend on its batch.
#if defined(__AVX512BW__)
INLINE Floats fmadd(Floats a, Floats b, Floats c) { return _mm512_fmadd_ps(a, b, c); }
INLINE Floats load_floats(const Float16Bits* p) { return _mm512_cvtph_ps(load<__m256i>(p)); }
INLINE Float16Bits to_float16(float x) { return Float16Bits(_cvtss_sh(x, _MM_FROUND_TO_NEAREST_INT)); }
INLINE Ints widen_pairs(const int8_t* p) { return (Ints)_mm512_cvtepi8_epi16(load<__m256i>(p)); }
INLINE void narrow(int16_t* p, Ints x) { store(p, _mm512_cvtepi32_epi16((__m512i)x)); }
INLINE Words widen(const BFloat16Bits* p) { return (Words)_mm512_cvtepu16_epi32(load<__m256i>(p)); }
INLINE Floats halves_to_floats(Words w) { return _mm512_cvtph_ps(_mm512_cvtepi32_epi16((__m512i)w)); }
INLINE void narrow(int8_t* p, Ints x) { store(p, _mm512_cvtepi32_epi8((__m512i)x)); }
INLINE Words look_up_bytes(const uint8_t* table, Words x) {
  return (Words)_mm512_shuffle_epi8(_mm512_broadcast_i32x4(load<__m128i>(table)), (__m512i)x);
}
INLINE Floats max(Floats a, Floats b) { return _mm512_max_ps(a, b); }
INLINE Floats min(Floats a, Floats b) { return _mm512_min_ps(a, b); }
INLINE float max_lane(Floats x) { return _mm512_reduce_max_ps(x); }
INLINE float sum_lanes(Floats x) { return _mm512_reduce_add_ps(x); }
INLINE void cpu_relax() { _mm_pause(); }
#elif defined(__AVX2__)
INLINE Floats fmadd(Floats a, Floats b, Floats c) { return _mm256_fmadd_ps(a, b, c); }
INLINE Floats load_floats(const Float16Bits* p) { return _mm256_cvtph_ps(load<__m128i>(p)); }
INLINE Float16Bits to_float16(float x) { return Float16Bits(_cvtss_sh(x, _MM_FROUND_TO_NEAREST_INT)); }
INLINE Ints widen_pairs(const int8_t* p) { return (Ints)_mm256_cvtepi8_epi16(load<__m128i>(p)); }
INLINE void narrow(int16_t* p, Ints x) {
  store(p, _mm_packs_epi32(_mm256_castsi256_si128((__m256i)x), _mm256_extracti128_si256((__m256i)x, 1)));
}
INLINE Words widen(const BFloat16Bits* p) { return (Words)_mm256_cvtepu16_epi32(load<__m128i>(p)); }
INLINE Floats halves_to_floats(Words w) {
  const __m256i low = (__m256i)(w & 0xffffu);
  return _mm256_cvtph_ps(_mm_packus_epi32(_mm256_castsi256_si128(low), _mm256_extracti128_si256(low, 1)));
}
INLINE void narrow(int8_t* p, Ints x) {
  __m128i halves = _mm_packs_epi32(_mm256_castsi256_si128((__m256i)x),
                                   _mm256_extracti128_si256((__m256i)x, 1));
  store(p, _mm_cvtsi128_si64(_mm_packs_epi16(halves, halves)));
}
INLINE Words look_up_bytes(const uint8_t* table, Words x) {
  return (Words)_mm256_shuffle_epi8(_mm256_broadcastsi128_si256(load<__m128i>(table)), (__m256i)x);
}
INLINE Floats max(Floats a, Floats b) { return _mm256_max_ps(a, b); }
INLINE Floats min(Floats a, Floats b) { return _mm256_min_ps(a, b); }
INLINE float max_lane(Floats x) {
  x = max(x, _mm256_permute2f128_ps(x, x, 1));
  x = max(x, _mm256_permute_ps(x, 0x4e));
  return max(x, _mm256_permute_ps(x, 0xb1))[0];
}
INLINE float sum_lanes(Floats x) {
  x += _mm256_permute2f128_ps(x, x, 1);
  x += _mm256_permute_ps(x, 0x4e);
  return x[0] + x[1];
}
INLINE void cpu_relax() { _mm_pause(); }
#else
INLINE Floats fmadd(Floats a, Floats b, Floats c) {
  return (Floats)vfmaq_f32((float32x4_t)c, (float32x4_t)a, (float32x4_t)b);
}
INLINE Floats load_floats(const Float16Bits* p) { return (Floats)vcvt_f32_f16(load<float16x4_t>(p)); }
INLINE Float16Bits to_float16(float x) {
  const __fp16 half = x;
  return load<Float16Bits>(&half);
}
INLINE Ints widen_pairs(const int8_t* p) { return (Ints)vmovl_s8(vld1_s8(p)); }
INLINE void narrow(int16_t* p, Ints x) { vst1_s16(p, vmovn_s32((int32x4_t)x)); }
INLINE Words widen(const BFloat16Bits* p) { return (Words)vmovl_u16(load<uint16x4_t>(p)); }
INLINE Floats halves_to_floats(Words w) {
  return (Floats)vcvt_f32_f16(vreinterpret_f16_u16(vmovn_u32((uint32x4_t)w)));
}
INLINE void narrow(int8_t* p, Ints x) {
  int16x4_t halves = vmovn_s32((int32x4_t)x);
  store(p, vget_lane_s32((int32x2_t)vmovn_s16(vcombine_s16(halves, halves)), 0));
}
INLINE Words look_up_bytes(const uint8_t* table, Words x) { return (Words)vqtbl1q_u8(vld1q_u8(table), (uint8x16_t)x); }
INLINE Floats max(Floats a, Floats b) { return (Floats)vmaxq_f32((float32x4_t)a, (float32x4_t)b); }
INLINE Floats min(Floats a, Floats b) { return (Floats)vminq_f32((float32x4_t)a, (float32x4_t)b); }
INLINE float max_lane(Floats x) { return vmaxvq_f32((float32x4_t)x); }
INLINE float sum_lanes(Floats x) { return vaddvq_f32((float32x4_t)x); }
INLINE void cpu_relax() { asm volatile("yield"); }
#endif

// An `fmadd` into a tile's sum, which stays in its register. GCC would move the sums about.
INLINE void add_product(Floats& sum, Floats a, Floats b) {
#if defined(__AVX2__)
  asm volatile("vfmadd231ps %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
#else
  sum = fmadd(a, b, sum);
  keep_in_register(sum);
#endif
}

}  // namespace jetllama

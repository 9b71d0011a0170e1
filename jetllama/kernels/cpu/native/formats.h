// Weight formats. A 32-bit word holds kPerWord consecutive values of one output channel.
#pragma once

#include "numeric.h"

namespace jetllama {

// The order is that of FORMATS in packing.py.
enum class Format { kFloat32, kBFloat16, kFloat16, kInt8, kInt8Blockwise, kInt4Blockwise, kE4M3,
                    kE5M2, kInt4HalfScales, kE4M3Blockwise };

template <int PerWord, bool Blockwise = false, bool Integer = false>
struct Traits {
  static constexpr int kPerWord = PerWord;
  static constexpr bool kBlockwise = Blockwise, kInteger = Integer;

  // A block's scale and offset, from the word that follows it.
  static INLINE Floats scale(Words w) { return (Floats)w; }
  static INLINE Floats offset(Words) { return Floats{}; }
};

struct Float32 : Traits<1> {
  static INLINE Floats value(Words w, int) { return (Floats)w; }
};

struct BFloat16 : Traits<2> {
  static INLINE Floats value(Words w, int i) { return (Floats)(i ? w & 0xffff0000u : w << 16); }
};

// Float16 has its own order, so that the CPU can convert straight from memory: each kRun words
// of a line hold the first value of as many channels, and then the second.
struct Float16 : Traits<2> {
  static constexpr int kRun = 16;
};

template <bool Blockwise>
struct Int8 : Traits<4, Blockwise, true> {
  static INLINE Floats value(Words w, int i) { return to_floats((Ints)(w << (24 - 8 * i)) >> 24); }
};

struct Float16Pair {
  static INLINE Floats value(Words w, int i) { return halves_to_floats(i ? w >> 16 : w); }
};

// Byte i holds value i in its low half and value i + 4 in its high half. A block's last word is a
// pair of Half: its scale, and then its offset.
template <class Half>
struct Int4 : Traits<8, true, true> {
  static INLINE Floats value(Words w, int i) {
    return to_floats((Ints)(w >> (i % 4 * 8 + i / 4 * 4) & 15u));
  }
  static INLINE Floats scale(Words w) { return Half::value(w, 0); }
  static INLINE Floats offset(Words w) { return Half::value(w, 1); }
};

template <int ExponentBits, bool Blockwise = false>
struct Float8 : Traits<4, Blockwise> {
  static constexpr uint32_t kBias = (1 << (ExponentBits - 1)) - 1;
  static INLINE Floats value(Words w, int i) {
    Words top = w << (24 - 8 * i);
    Floats normal = (Floats)(((top & 0x7f000000u) >> (8 - ExponentBits)) + ((127 - kBias) << 23));
    // A subnormal has no leading one, and only for a subnormal is the second reading smaller.
    Floats size = min(normal, normal * 2.0f - 1.0f / (1 << (kBias - 1)));
    return (Floats)((Words)size | (top & 0x80000000u));
  }
};

template <class Body>
void with_format(Format format, Body body) {
  switch (format) {
    case Format::kFloat32: return body(Float32{});
    case Format::kBFloat16: return body(BFloat16{});
    case Format::kFloat16: return body(Float16{});
    case Format::kInt8: return body(Int8<false>{});
    case Format::kInt8Blockwise: return body(Int8<true>{});
    case Format::kInt4Blockwise: return body(Int4<BFloat16>{});
    case Format::kE4M3: return body(Float8<4>{});
    case Format::kE5M2: return body(Float8<5>{});
    case Format::kInt4HalfScales: return body(Int4<Float16Pair>{});
    case Format::kE4M3Blockwise: return body(Float8<4, true>{});
  }
}

}  // namespace jetllama

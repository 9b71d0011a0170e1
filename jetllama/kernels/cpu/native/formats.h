// Weight formats. Each reads a block for the tile's vector `v` of channels.
//
// `value` gives the i-th of the kPerLine columns that are in a line, as floats. An integer format
// has unsigned *levels* up to kLargest, of which kZero stands for zero, since x86 multiplies
// unsigned bytes by signed ones. Its `levels` gives those of four columns, a byte each.
#pragma once

#include "panels.h"

namespace jetllama {

// The order is that of FORMATS in packing.py.
enum class Format { kFloat32, kBFloat16, kFloat16, kInt8, kInt8Blockwise, kInt4Blockwise, kE4M3,
                    kE5M2, kInt4HalfScales, kE4M3Blockwise, kInt5Blockwise, kMxfp4 };

template <int Bits, bool Blockwise = false>
struct Traits {
  static constexpr int kValueLines = Bits, kScaleWords = Blockwise * kPanel;
  static constexpr int kPerLine = kBlock % Bits ? kBlock : kBlock / Bits;
  static constexpr bool kBlockwise = Blockwise, kInteger = false, kHasOffsets = false;

  static INLINE Floats scale(Lines w, int v) { return (Floats)w.at(kValueLines, v); }
  static INLINE Floats offset(Lines, int) { return Floats{}; }
};

struct Float32 : Traits<32> {
  static INLINE Floats value(Lines w, int line, int, int v) { return (Floats)w.at(line, v); }
};

struct BFloat16 : Traits<16> {
  static INLINE Floats half(Words w, int i) { return (Floats)(i ? w & 0xffff0000u : w << 16); }
  static INLINE Floats value(Lines w, int line, int i, int v) { return half(w.at(line, v), i); }
};

// Float16 has its own order, so that the CPU can convert straight from memory: each kRun words
// of a line hold the first value of as many channels, and then the second.
struct Float16 : Traits<16> {
  static constexpr int kRun = 16;

  static INLINE Floats half(Words w, int i) { return halves_to_floats(i ? w >> 16 : w); }
  static INLINE Floats value(Lines w, int line, int i, int v) {
    const int channel = v * kLanes, in_run = channel % kRun;
    const auto* run = reinterpret_cast<const Float16Bits*>(w.address(line, channel - in_run));
    return load_floats(run + i * kRun + in_run);
  }
};

template <int ExponentBits, bool Blockwise = false>
struct Float8 : Traits<8, Blockwise> {
  static constexpr uint32_t kBias = (1 << (ExponentBits - 1)) - 1;
  static INLINE Floats value(Lines w, int line, int i, int v) {
    Words top = w.at(line, v) << (24 - 8 * i);
    Floats normal = (Floats)(((top & 0x7f000000u) >> (8 - ExponentBits)) + ((127 - kBias) << 23));
    // A subnormal has no leading one, and only for a subnormal is the second reading smaller.
    Floats size = min(normal, normal * 2.0f - 1.0f / (1 << (kBias - 1)));
    return (Floats)((Words)size | (top & 0x80000000u));
  }
};

template <class W, int Bits, int Zero, bool Blockwise>
struct Integer : Traits<Bits, Blockwise> {
  static constexpr bool kInteger = true;
  static constexpr int kLargest = (1 << Bits) - 1, kZero = Zero;

  static INLINE Floats value(Lines w, int line, int i, int v) {
    const Words four = W::levels(w, line * (W::kPerLine / 4) + i / 4, v);
    return to_floats((Ints)(four >> i % 4 * 8 & 255u) - kZero);
  }
};

template <bool Blockwise>
struct Int8 : Integer<Int8<Blockwise>, 8, 128, Blockwise> {
  static INLINE Words levels(Lines w, int quad, int v) { return w.at(quad, v); }
};

// The low five bits of the bytes in a block's five lines are its first five quads. The other three
// quads are pieced together from the high bits, as `_five_bit_lines` in packing.py spreads them.
struct Int5 : Integer<Int5, 5, 16, true> {
  static INLINE Words levels(Lines w, int quad, int v) {
    if (quad < 5) return w.at(quad, v) & 0x1f1f1f1fu;
    const Words low = w.at(quad - 5, v) >> 5 & 0x07070707u;
    if (quad < 7) return low | (w.at(quad - 2, v) >> 2 & 0x18181818u);
    return low | (w.at(3, v) >> 4 & 0x08080808u) | (w.at(4, v) >> 3 & 0x10101010u);
  }
};

// The low halves of a line's bytes are one quad, and the high halves the next. A block's last line
// has pairs of Half: the scale, and then the offset.
template <class Half>
struct Int4 : Integer<Int4<Half>, 4, 0, true> {
  static constexpr bool kHasOffsets = true;

  static INLINE Words levels(Lines w, int quad, int v) {
    return w.at(quad / 2, v) >> quad % 2 * 4 & 0x0f0f0f0fu;
  }
  static INLINE Floats scale(Lines w, int v) { return Half::half(w.at(4, v), 0); }
  static INLINE Floats offset(Lines w, int v) { return Half::half(w.at(4, v), 1); }
};

// Twice an E2M1 number is an integer from -12 to 12, so the scales are stored halved. The nibbles
// lie as Int4's do. A block ends with half a line, which has each channel's scale in bfloat16.
struct Mxfp4 : Integer<Mxfp4, 4, 12, true> {
  static constexpr int kLargest = 31, kScaleWords = kPanel / 2;

  static INLINE Words levels(Lines w, int quad, int v) {
    static constexpr uint8_t kLevels[16] = {12, 13, 14, 15, 16, 18, 20, 24, 12, 11, 10, 9, 8, 6, 4, 0};
    return look_up_bytes(kLevels, Int4<BFloat16>::levels(w, quad, v));
  }
  static INLINE Floats scale(Lines w, int v) {
    const int channel = (w.lane + v * kLanes) % kPanel;
    return load_floats(reinterpret_cast<const BFloat16Bits*>(w.address(4, v * kLanes) - channel) + channel);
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
    case Format::kInt4HalfScales: return body(Int4<Float16>{});
    case Format::kE4M3Blockwise: return body(Float8<4, true>{});
    case Format::kInt5Blockwise: return body(Int5{});
    case Format::kMxfp4: return body(Mxfp4{});
  }
}

}  // namespace jetllama

// How a register tile reads weights.
//
// Weights are words [panel][block][line][kPanel channels]. A block covers kBlock columns: its lines
// of values, and then in a blockwise format its scales. A panel is padded to whole lines, and ends
// with a line of float32 scales.
#pragma once

#include "numeric.h"

namespace jetllama {

constexpr int kPanel = 32, kBlock = 32, kPanelVectors = kPanel / kLanes;

template <class W>
constexpr int kBlockWords = W::kValueLines * kPanel + W::kScaleWords;

// A tile's position in the weights. A tile that is wider than a panel spans adjacent panels.
struct Lines {
  const uint32_t* first;
  int64_t panel_words;
  int lane = 0;  // The channel of its panel that `first` is at.

  INLINE const uint32_t* address(int64_t line, int channel) const {
    return first + channel / kPanel * panel_words + line * kPanel + channel % kPanel;
  }

  Lines from(int channel) const { return {first + channel, panel_words, lane + channel}; }

  INLINE Words at(int64_t line, int vector) const { return load<Words>(address(line, vector * kLanes)); }
};

// Prefetches weights ahead of the arithmetic, a little at a time, so that memory is never idle.
struct Prefetcher {
  uintptr_t next;
  int64_t stride;  // The bytes to fetch while a block is multiplied.

  // Fetches one of a block's `Parts`, for a tile of V vectors.
  template <int V, int Parts = 1>
  INLINE void step(Lines w) {
    const int64_t bytes = (stride + Parts - 1) / uint64_t{Parts};
    for (int64_t i = 0; i < bytes; i += kCacheLine) {
      UNROLL for (int panel = 0; panel * kPanelVectors < V; ++panel) {
        __builtin_prefetch(reinterpret_cast<const void*>(next + panel * w.panel_words * 4 + i), 0, 2);
      }
    }
    next += bytes;
  }
};

}  // namespace jetllama

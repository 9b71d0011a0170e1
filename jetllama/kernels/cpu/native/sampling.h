// Chooses a token for each row, as engine/sampling/sampler.py does, and with the same noise.
//
// One thread takes a whole row, which stays in its cache for the few passes that the row needs.
#pragma once

#include <cmath>

#include "thread_pool.h"

namespace jetllama {

constexpr int kTopCandidates = 32;
constexpr int32_t kNoToken = -1, kInPrompt = 1, kOneUse = 2;
constexpr uint32_t kProcessedLogprobs = 2;

// A packed Row and its SamplingOptions: see step.py.
struct SampleRow {
  int32_t hidden, position, slot, target;
  uint32_t seed_low, seed_high, top_k, logprobs, adjusted, masked;
  float temperature, top_p, min_p, repetition_penalty, presence_penalty, frequency_penalty;
};

// A row of a packed StepOutput.
struct SampleOutput {
  int32_t token, top_tokens[kTopCandidates];
  float logprob, top_logprobs[kTopCandidates];
};

struct Sampling {
  const float* logits;  // [rows, width]
  const SampleRow* requests;
  const uint32_t* masks;  // [rows, width / 32]
  const float* bias;      // [slots, width]
  int32_t* counts;        // [slots, width]
  int32_t* last;          // [slots]
  SampleOutput* out;
  int64_t rows, slots, width, vocab;  // `width` is `vocab` with padding, a multiple of 32.
};

namespace sampling_detail {

constexpr float kNegInf = -INFINITY;

// The hash Threefry-2x32-20, for one number or for a vector of them.
template <class T>
INLINE void threefry(uint32_t key_high, uint32_t key_low, T number, T& high, T& low) {
  constexpr int kRotations[2][4] = {{13, 15, 26, 6}, {17, 29, 16, 24}};
  const uint32_t keys[3] = {key_high, key_low, key_high ^ key_low ^ 0x1BD11BDAu};
  high = T{} + key_high;
  low = number + key_low;
  UNROLL for (uint32_t group = 1; group <= 5; ++group) {
    UNROLL for (int bits : kRotations[(group - 1) % 2]) {
      high += low;
      low = high ^ (low << bits | low >> (32 - bits));
    }
    high += keys[group % 3];
    low += keys[(group + 1) % 3] + group;
  }
}

// The same Gumbel noise as engine/sampling/noise.py.
class Noise {
 public:
  explicit Noise(const SampleRow& row) {
    threefry<uint32_t>(row.seed_high, row.seed_low, row.position, high_, low_);
  }

  INLINE Floats gumbel(Ints tokens) const {
    Words high, low;
    threefry(high_, low_, (Words)tokens, high, low);
    const Floats uniform = (Floats)((high ^ low) >> 9 | 0x3f800000u) - 1.0f;
    return -logarithm(-logarithm(max(uniform, splat(1.17549435e-38f))));
  }

 private:
  uint32_t high_, low_;
};

// A running argmax: the best score so far, and the first token to have that score.
struct ArgMax {
  Floats scores = splat(kNegInf);
  Ints tokens = splat(kNoToken);

  INLINE void update(Floats score, Ints token) {
    tokens = score > scores ? token : tokens;
    scores = score > scores ? score : scores;
  }

  float score() const { return max_lane(scores); }

  int32_t token() const {
    return -max_lane(scores == score() ? -to_floats(tokens) : splat(kNegInf));
  }
};

INLINE Floats apply_penalties(Floats score, const SampleRow& row, Ints counts) {
  const Floats uses = to_floats(counts / kOneUse);
  const float factor = row.repetition_penalty;
  score = counts > 0 ? (score > 0 ? score / factor : score * factor) : score;
  return score - (row.frequency_penalty * uses + (uses > 0 ? splat(row.presence_penalty) : Floats{}));
}

// Writes the logits with their mask, bias and penalties. If one is NaN, no token is the best.
inline ArgMax score(const Sampling& s, int64_t index, float* scores) {
  const SampleRow& row = s.requests[index];
  const bool adjusted = row.adjusted && row.slot >= 0 && row.slot < s.slots;
  ArgMax best;
  Ints is_nan{};
  for (int32_t at = 0; at < s.width; at += kLanes) {
    const Ints tokens = at + lane_numbers();
    Floats score = load<Floats>(s.logits + index * s.width + at);
    if (adjusted) {
      const int64_t own = row.slot * s.width + at;
      score = apply_penalties(score + load<Floats>(s.bias + own), row, load<Ints>(s.counts + own));
    }
    if (row.masked) {
      const Words bits = Words{} + s.masks[(index * s.width + at) / 32];
      score = (bits >> (Words)(tokens & 31) & 1u) != 0 ? score : splat(kNegInf);
    }
    score = tokens < int32_t(s.vocab) ? score : splat(kNegInf);
    is_nan |= score != score;
    best.update(score, tokens);
    store(scores + at, score);
  }
  return any(is_nan) ? ArgMax{} : best;
}

// Vectors of a row's scores, each with its first token, that are still in the running.
struct Candidates {
  float* scores;  // (score - best) / temperature, so each is the logarithm of a weight.
  int32_t* firsts;
  int64_t vectors;

  Floats at(int64_t vector) const { return load<Floats>(scores + vector * kLanes); }

  // Hides the scores below `floor`, and drops the vectors that have no other.
  void keep_at_least(float floor) {
    int64_t kept = 0;
    for (int64_t v = 0; v < vectors; ++v) {
      const Floats score = at(v);
      store(scores + kept * kLanes, score >= floor ? score : splat(kNegInf));
      firsts[kept] = firsts[v];
      kept += max_lane(score) >= floor;
    }
    vectors = kept;
  }

  // At least k scores reach the k-th best of the vectors' maxima, so only those need be ranked.
  void keep_top_k(int64_t k) {
    std::vector<float> ranked(vectors);
    auto keep_from_kth = [&] {
      if (k > int64_t(ranked.size())) return;
      std::nth_element(ranked.begin(), ranked.begin() + k - 1, ranked.end(), std::greater<>());
      keep_at_least(ranked[k - 1]);
    };
    for (int64_t v = 0; v < vectors; ++v) ranked[v] = max_lane(at(v));
    keep_from_kth();
    ranked.assign(scores, scores + vectors * kLanes);
    keep_from_kth();
  }
};

INLINE Floats weight_of(Floats score) { return score < -87.0f ? Floats{} : exponential(score); }

// Draws a token under top-k, top-p and min-p. engine/sampling/truncation.py says why testing the
// winners in turn is exact. `noisy` has room for a row.
inline int32_t draw(const SampleRow& row, Candidates candidates, float* noisy) {
  if (row.top_k) candidates.keep_top_k(row.top_k);
  const Noise noise(row);
  const float min_score = row.min_p > 0 ? std::log(row.min_p) : kNegInf;
  for (int64_t v = 0; v < candidates.vectors; ++v) {
    const Floats score = candidates.at(v);
    const Floats sum = score + noise.gumbel(candidates.firsts[v] + lane_numbers());
    store(noisy + v * kLanes, score >= min_score ? sum : splat(kNegInf));
  }
  float total = 0;
  int32_t winner = kNoToken;  // An index into the candidates.
  for (float above = kNegInf;; above = candidates.scores[winner]) {
    ArgMax heavier;
    Floats masses{};
    for (int32_t v = 0; v < candidates.vectors; ++v) {
      const Floats score = candidates.at(v);
      heavier.update(score > above ? load<Floats>(noisy + v * kLanes) : splat(kNegInf),
                   v * kLanes + lane_numbers());
      if (row.top_p < 1) masses += score > above ? weight_of(score) : Floats{};
    }
    const float mass = sum_lanes(masses);
    if (winner == kNoToken) total = mass;
    if (heavier.token() == kNoToken || mass < row.top_p * total) break;
    winner = heavier.token();
    if (row.top_p >= 1) break;
  }
  return winner == kNoToken ? kNoToken : candidates.firsts[winner / kLanes] + winner % kLanes;
}

inline int32_t choose(const Sampling& s, int64_t index) {
  const SampleRow& row = s.requests[index];
  const int64_t vectors = s.width / kLanes;
  float* scores = scratch<float>(2 * s.width);
  const ArgMax best = score(s, index, scores);
  if (!(row.temperature > 0) || best.token() == kNoToken) return best.token();
  int32_t* firsts = scratch<int32_t>(vectors);
  const float maximum = best.score();
  for (int64_t v = 0; v < vectors; ++v) {
    store(scores + v * kLanes, (load<Floats>(scores + v * kLanes) - maximum) / row.temperature);
    firsts[v] = v * kLanes;
  }
  return draw(row, {scores, firsts, vectors}, scores + s.width);
}

// The greatest weight such that the weights at or above it measure `needed` in all, or else 0. It is
// found a bit at a time, since floats in [0, 1] order as their bits do.
template <class Measure>
float threshold_for(const float* weights, int64_t width, float needed, Measure measure) {
  Words bits{};
  for (uint32_t bit = 1u << 29; bit; bit >>= 1) {
    Floats sums{};
    for (int64_t at = 0; at < width; at += kLanes) {
      const Floats weight = load<Floats>(weights + at);
      sums += weight >= (Floats)(bits | bit) ? measure(weight) : Floats{};
    }
    if (sum_lanes(sums) >= needed) bits |= bit;
  }
  return ((Floats)bits)[0];
}

// The row's scores at their temperature, with -inf for the tokens that could not have been drawn.
inline const float* as_drawn(const Sampling& s, int64_t index, int32_t drawn) {
  const SampleRow& row = s.requests[index];
  float *scores = scratch<float>(2 * s.width), *weights = scores + s.width;
  const float maximum = score(s, index, scores).score();
  if (!(row.temperature > 0)) return scores;
  for (int64_t at = 0; at < s.width; at += kLanes) {
    const Floats scaled = (load<Floats>(scores + at) - maximum) / row.temperature;
    store(scores + at, scaled);
    store(weights + at, weight_of(scaled));
  }
  float least = 0;
  if (row.top_k) least = threshold_for(weights, s.width, row.top_k, [](Floats) { return splat(1.0f); });
  if (row.top_p < 1) {
    Floats masses{};
    for (int64_t at = 0; at < s.width; at += kLanes) {
      const Floats weight = load<Floats>(weights + at);
      masses += weight >= least ? weight : Floats{};
    }
    const float needed = row.top_p * sum_lanes(masses);
    least = std::max(least, threshold_for(weights, s.width, needed, [](Floats weight) { return weight; }));
  }
  least = std::max(least, row.min_p);
  for (int32_t at = 0; least > 0 && at < s.width; at += kLanes) {
    // At the very edge, rounding could leave out the token that was drawn.
    const Ints is_kept = (load<Floats>(weights + at) >= least) | (at + lane_numbers() == drawn);
    store(scores + at, is_kept ? load<Floats>(scores + at) : splat(kNegInf));
  }
  return scores;
}

// Writes the logprobs of the row's token and of the likeliest tokens.
inline void write_logprobs(const float* logits, int64_t vocab, SampleOutput& out) {
  float* top = out.top_logprobs;
  std::fill_n(top, kTopCandidates, kNegInf);
  auto vector = [&](int32_t at) {
    return at + lane_numbers() < int32_t(vocab) ? load<Floats>(logits + at) : splat(kNegInf);
  };
  for (int32_t at = 0; at < vocab; at += kLanes) {
    if (!any(vector(at) > top[kTopCandidates - 1])) continue;
    for (int32_t token = at; token < std::min<int64_t>(vocab, at + kLanes); ++token) {
      int rank = kTopCandidates - 1;
      if (!(logits[token] > top[rank])) continue;
      for (; rank > 0 && logits[token] > top[rank - 1]; --rank) {
        top[rank] = top[rank - 1];
        out.top_tokens[rank] = out.top_tokens[rank - 1];
      }
      top[rank] = logits[token];
      out.top_tokens[rank] = token;
    }
  }
  const float maximum = top[0];
  Floats masses{};
  for (int32_t at = 0; at < vocab; at += kLanes) masses += weight_of(vector(at) - maximum);
  const float normalizer = std::log(sum_lanes(masses));
  for (int rank = 0; rank < kTopCandidates; ++rank) top[rank] = top[rank] - maximum - normalizer;
  if (out.token >= 0 && out.token < vocab) out.logprob = logits[out.token] - maximum - normalizer;
}

}  // namespace sampling_detail

// No two rows may have the same slot.
inline void sample(const Sampling& s) {
  using namespace sampling_detail;
  parallel_for(s.rows, [&](int64_t index) {
    const SampleRow& row = s.requests[index];
    SampleOutput& out = s.out[index] = {};
    if (row.hidden < 0) return;  // The row only pads the batch.
    out.token = row.target >= 0 ? row.target : choose(s, index);
    if (row.logprobs) {
      const bool is_processed = row.logprobs == kProcessedLogprobs;
      write_logprobs(is_processed ? as_drawn(s, index, out.token) : s.logits + index * s.width, s.vocab, out);
    }
    if (row.slot < 0 || row.slot >= s.slots) return;
    s.last[row.slot] = out.token;
    if (row.adjusted && out.token >= 0 && out.token < s.width) {
      s.counts[row.slot * s.width + out.token] += kOneUse;
    }
  });
}

}  // namespace jetllama

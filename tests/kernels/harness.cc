// Runs the kernels with no XLA, for sanitizers and emulators. Every array is a heap block of its
// exact size, and every case runs on two threads at once. Cases come on stdin as length-prefixed
// arrays; results go to stdout.
#include <cstdio>
#include <cstdlib>

#include "attention.h"
#include "delta_rule.h"
#include "grouped_matmul.h"
#include "low_rank.h"
#include "matmul.h"
#include "rowwise.h"
#include "sampling.h"

using namespace jetllama;
using Bytes = std::vector<char>;

template <class T>
T* as(Bytes& bytes) { return reinterpret_cast<T*>(bytes.data()); }

// The kernels, in the order of test_cpu_builds.py's `Kernel`.
enum Kernel { kMatmul, kRmsNorm, kSwiglu, kAttention, kLowRank, kGroupedMatmul, kSample, kRowSums, kDeltaRule,
              kLinear, kLayerNorm };

// Attention for each type of page, in the order of test_cpu_builds.py's PAGE_TYPES.
void (*const kAttentionByPageType[])(const Attention&) = {attention<float>, attention<BFloat16Bits>,
                                                          attention<Float16Bits>, attention<int8_t>};

// Runs two steps, of five arrays each, over the pages in a[2]. The soft cap comes last.
void run_attention(const int64_t* n, std::vector<Bytes>& a) {
  for (int step = 0; step < 2; ++step) {
    Bytes* in = &a[3 + 5 * step];
    Attention call{as<float>(in[0]), as<float>(in[1]), as<int32_t>(in[2]), as<int32_t>(in[3]),
                   as<int32_t>(in[4]), a[2].data(), nullptr,
                   n[1 + step], n[3], n[4], n[5], n[6], n[7], n[8], n[10], *as<float>(a.back())};
    a[1] = Bytes(call.tokens * call.heads * call.head_dim * sizeof(float));
    call.out = as<float>(a[1]);
    if (!call.in_bounds()) std::abort();
    kAttentionByPageType[n[9]](call);
  }
}

// The result is each row's token and its logprob.
void run_sample(const int64_t* n, std::vector<Bytes>& a) {
  std::vector<SampleOutput> chosen(n[1]);
  sample({as<float>(a[2]), as<SampleRow>(a[3]), as<uint32_t>(a[4]), as<float>(a[5]),
          as<int32_t>(a[6]), as<int32_t>(a[7]), chosen.data(), n[1], n[1], n[2], n[3]});
  float* out = as<float>(a[1]);
  for (const SampleOutput& row : chosen) {
    *out++ = row.token;
    *out++ = row.logprob;
  }
}

// a[0] holds the kernel and its sizes, and a[1] receives the result.
void run(std::vector<Bytes>& a) {
  const int64_t* n = as<int64_t>(a[0]);
  float *out = as<float>(a[1]), *x = as<float>(a[2]);
  switch (Kernel(n[0])) {
    case kMatmul:
      return matmul({x, as<uint32_t>(a[3]), out, n[1], n[2], n[3], Format(n[4]), n[5]});
    case kLinear:
      return matmul({x, as<uint32_t>(a[3]), out, n[1], n[2], n[3], Format::kFloat32, 0, Activation(n[4]),
                     n[5] != 0, as<float>(a[4])});
    case kLayerNorm:
      return layer_norm(x, as<float>(a[3]), as<float>(a[4]), as<float>(a[5]), out, n[1], n[2], 1e-5f);
    case kGroupedMatmul:
      return grouped_matmul({x, as<uint32_t>(a[3]), out, n[1], n[2], n[3], Format(n[4]), n[5]},
                            as<int32_t>(a[4]), n[6]);
    case kDeltaRule:
      return delta_rule({x, as<float>(a[3]), as<float>(a[4]), as<float>(a[5]), as<float>(a[6]),
                         as<int32_t>(a[7]), as<int32_t>(a[8]), as<int32_t>(a[9]), as<float>(a[10]), out,
                         n[1], n[2], n[3], n[4], n[5], n[6], n[7], n[8], n[9], n[10], n[11]});
    case kRmsNorm:
      return rms_norm(x, as<float>(a[3]), out, n[1], n[2], 1e-5f);
    case kRowSums:
      return row_sums(x, out, n[1], n[2]);
    case kSwiglu:
      return swiglu(x, out, n[1], n[2]);
    case kLowRank:
      a[1] = a[3];
      return add_low_rank<BFloat16Bits>({x, as<float>(a[1]), as<BFloat16Bits>(a[4]), as<BFloat16Bits>(a[5]),
                                         as<int32_t>(a[6]), n + 7, n[1], n[2], n[3], n[4], n[5], n[6]});
    case kAttention:
      return run_attention(n, a);
    case kSample:
      return run_sample(n, a);
  }
}

int main() {
  ThreadPool::requested_threads = 3;
  for (int64_t count, size; std::fread(&count, 8, 1, stdin);) {
    std::vector<Bytes> arrays;
    while (count-- && std::fread(&size, 8, 1, stdin)) {
      arrays.emplace_back(size);
      if (size && !std::fread(arrays.back().data(), size, 1, stdin)) return 1;
    }
    std::vector<Bytes> copy = arrays;
    std::thread other([&] { run(copy); });
    run(arrays);
    other.join();
    if (arrays[1] != copy[1]) return 1;
    std::fwrite(arrays[1].data(), 1, arrays[1].size(), stdout);
  }
}

// Prints the best rate, in bytes a second, at which THREADS threads read 1 GiB on huge pages.
// It tries several numbers of streams for each thread, with and without prefetching.
#include <sys/mman.h>

#include <algorithm>
#include <chrono>
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <thread>
#include <vector>

// The widest vector that the CPU has: GCC would take a wider one through the stack.
typedef uint64_t Vector __attribute__((vector_size(__BIGGEST_ALIGNMENT__)));
typedef Vector Line[64 / sizeof(Vector)];
volatile uint64_t sink;

template <int Streams, int Ahead>
void read(const Line* data, size_t count) {
  Vector sum{};
  for (size_t i = 0, each = count / Streams; i < each; ++i) {
    for (int s = 0; s < Streams; ++s) {
      if (Ahead) __builtin_prefetch(data + s * each + i + Ahead, 0, 2);
      for (Vector part : data[s * each + i]) sum ^= part;
    }
  }
  for (size_t i = 0; i < sizeof sum / 8; ++i) sink = sum[i];
}

int main(int, char** arguments) {
  const size_t threads = std::atoi(arguments[1]), bytes = 1 << 30, each = bytes / 64 / threads;
  auto* data = (Line*)mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANON, -1, 0);
#ifdef MADV_HUGEPAGE
  madvise(data, bytes, MADV_HUGEPAGE);
#endif
  std::memset(data, 1, bytes);
  const auto ways = {read<1, 0>, read<1, 64>, read<2, 0>, read<2, 32>,
                     read<4, 0>, read<4, 16>, read<8, 0>};
  // The ways take turns. One after another, the best would be whichever met a quiet moment.
  std::vector<std::vector<double>> rates(ways.size());
  for (int round = 0; round < 7; ++round) {
    auto measured = rates.begin();
    for (auto way : ways) {
      const auto start = std::chrono::steady_clock::now();
      std::vector<std::thread> workers;
      for (size_t t = 0; t < threads; ++t) workers.emplace_back(way, data + t * each, each);
      for (auto& worker : workers) worker.join();
      const std::chrono::duration<double> took = std::chrono::steady_clock::now() - start;
      measured++->push_back(bytes / took.count());
    }
  }
  double best = 0;
  for (auto& measured : rates) {
    std::sort(measured.begin(), measured.end());
    best = std::max(best, measured[measured.size() / 2]);
  }
  std::printf("%.0f\n", best);
}

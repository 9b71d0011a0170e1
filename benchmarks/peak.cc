// Prints the multiply-adds a second of THREADS threads whose operands never leave their registers:
// first in float32, and then with the fastest integer instructions that cannot overflow.
// Build it with the flags of one of the kernels' instruction sets.
#include <algorithm>
#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <thread>
#include <vector>

#include "../jetllama/kernels/cpu/native/simd.h"

using namespace jetllama;

constexpr int kSums = 12, kRepeats = 4'000'000;

template <class Vector, class Step>
void repeat(Step step) {
  Vector sums[kSums] = {}, operand = {};
  for (int i = 0; i < kRepeats; ++i) {
    UNROLL for (Vector& sum : sums) {
      keep_in_register(operand);
      sum = step(sum, operand);
      keep_in_register(sum);
    }
  }
}

void floats() {
  repeat<Floats>([](Floats sum, Floats x) { return fmadd(x, x, sum); });
}

void pairs() {
  repeat<Ints>([](Ints sum, Ints x) { return dot_pairs(sum, x, x); });
}

void nibbles() {
  repeat<Ints>([](Ints sum, Ints x) { return dot_bytes<15>(sum, (Words)x, x); });
}

double rate(void (*work)(), int products_per_lane, int threads) {
  std::vector<double> seconds;
  for (int round = 0; round < 5; ++round) {
    const auto start = std::chrono::steady_clock::now();
    std::vector<std::thread> workers;
    for (int t = 0; t < threads; ++t) workers.emplace_back(work);
    for (auto& worker : workers) worker.join();
    seconds.push_back(std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count());
  }
  std::sort(seconds.begin(), seconds.end());
  return 1.0 * threads * kRepeats * kSums * kLanes * products_per_lane / seconds[seconds.size() / 2];
}

int main(int, char** arguments) {
  const int threads = std::atoi(arguments[1]);
  const double int4 = rate(nibbles, 4, threads);
  const double int8 = byte_run(255) ? int4 : rate(pairs, 2, threads);
  std::printf("{\"float\": %.0f, \"int8\": %.0f, \"int4\": %.0f}\n", rate(floats, 1, threads), int8, int4);
}

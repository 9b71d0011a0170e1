// A parallel loop for kernels that last microseconds: workers spin between calls, then sleep.
#pragma once

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <mutex>
#include <new>
#include <system_error>
#include <thread>

#include "numeric.h"

namespace jetllama {

class ThreadPool {
 public:
  // The thread count. It is read once, when the first parallel loop runs.
  static inline std::atomic<int> requested_threads{1};

  static ThreadPool& shared() {
    static ThreadPool* pool = new ThreadPool(requested_threads);  // Workers outlive main().
    return *pool;
  }

  // Runs one caller's loop at a time. The caller works too, and never waits for a worker that has
  // not yet started.
  template <class Body>
  void run(int64_t count, const Body& body) {
    std::lock_guard<std::mutex> run_lock(run_mutex_);
    const int64_t threads = shares_.size();
    for (int64_t t = 0; t < threads; ++t) {
      shares_[t].next.store(count * t / threads, std::memory_order_relaxed);
      shares_[t].end = count * (t + 1) / threads;
    }
    body_ = &body;
    call_ = [](const void* erased, int64_t item) { (*static_cast<const Body*>(erased))(item); };
    ++epoch_;
    if (sleepers_ > 0) {
      std::lock_guard<std::mutex> lock(sleep_mutex_);
      wake_.notify_all();
    }
    drain(0);
    ++epoch_;
    for (int spins = 1; working_ > 0; ++spins) pause(spins);
    if (out_of_memory_.exchange(false)) throw std::bad_alloc();
  }

 private:
  static constexpr auto kSpinTime = std::chrono::milliseconds(2);
  static constexpr int kSpinsPerYield = 256;

  // A thread streams through its own run of items, then helps with the others'.
  struct alignas(kCacheLine) Share {
    std::atomic<int64_t> next;
    int64_t end;
  };

  explicit ThreadPool(int threads) : shares_(threads) {
    try {
      for (int t = 1; t < threads; ++t) std::thread([this, t] { work(t); }).detach();
    } catch (const std::system_error&) {  // The threads that started take the others' shares.
    }
  }

  static void pause(int spins) { spins % kSpinsPerYield ? cpu_relax() : std::this_thread::yield(); }

  void drain(size_t thread) {
    for (size_t i = 0; i < shares_.size(); ++i) {
      Share& share = shares_[(thread + i) % shares_.size()];
      while (share.next.load(std::memory_order_relaxed) < share.end) {
        int64_t item = share.next.fetch_add(1, std::memory_order_relaxed);
        try {
          if (item < share.end) call_(body_, item);
        } catch (const std::bad_alloc&) {
          out_of_memory_ = true;
        }
      }
    }
  }

  void await_change(uint64_t seen) {
    const auto deadline = std::chrono::steady_clock::now() + kSpinTime;
    for (int spins = 1; epoch_ == seen; ++spins) {
      pause(spins);
      if (spins % kSpinsPerYield || std::chrono::steady_clock::now() < deadline) continue;
      std::unique_lock<std::mutex> lock(sleep_mutex_);
      ++sleepers_;
      wake_.wait(lock, [&] { return epoch_ != seen; });
      --sleepers_;
    }
  }

  [[noreturn]] void work(size_t thread) {
    for (uint64_t seen = 0;;) {
      await_change(seen);
      seen = epoch_;
      if (seen % 2 == 0) continue;
      ++working_;
      if (epoch_ == seen) drain(thread);  // The loop is still open, so its caller will wait.
      --working_;
    }
  }

  std::vector<Share> shares_;
  const void* body_ = nullptr;
  void (*call_)(const void*, int64_t) = nullptr;
  alignas(kCacheLine) std::atomic<uint64_t> epoch_{0};  // Odd while a loop is open.
  alignas(kCacheLine) std::atomic<int> working_{0};
  alignas(kCacheLine) std::atomic<int> sleepers_{0};
  std::atomic<bool> out_of_memory_{false};
  std::mutex run_mutex_, sleep_mutex_;
  std::condition_variable wake_;
};

template <class Body>
void parallel_for(int64_t count, const Body& body) {
  if (count > 1) return ThreadPool::shared().run(count, body);
  if (count == 1) body(0);
}

// Hands out rows kRows at a time, so that an item is worth giving to another thread.
template <class Body>
void parallel_rows(int64_t rows, const Body& body) {
  parallel_for(ceil_div(rows, kRows), [&](int64_t run) {
    for (int64_t row = run * kRows; row < std::min(rows, (run + 1) * kRows); ++row) body(row);
  });
}

}  // namespace jetllama

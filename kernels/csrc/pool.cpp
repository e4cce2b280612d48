#include "pool.h"

#include <atomic>
#include <chrono>
#include <cstdint>
#include <thread>
#include <vector>

namespace tailrace {
namespace {

// Longer than the Python between two steps, so that helpers sleep only when the engine is idle.
constexpr auto kSpinTime = std::chrono::milliseconds(2);
constexpr int kSpinsPerYield = 256;

// Waits briefly for `ready`, then offers the core to whoever else wants it.
template <class Ready>
bool spin(const Ready& ready) {
  for (int i = 0; i < kSpinsPerYield; ++i) {
    if (ready()) return true;
#if defined(__x86_64__)
    __builtin_ia32_pause();
#endif
  }
  std::this_thread::yield();
  return false;
}

// A run of pieces, as end << 32 | next. Each thread starts on its own, which keeps its reads
// sequential for the prefetcher, and then takes from the others'.
struct alignas(64) Share {
  std::atomic<uint64_t> range{0};

  int claim() {
    uint64_t seen = range.load(std::memory_order_relaxed);
    while (uint32_t(seen) < seen >> 32)
      if (range.compare_exchange_weak(seen, seen + 1, std::memory_order_acquire)) return int(seen);
    return -1;
  }
};

}  // namespace

struct Pool::State {
  explicit State(int threads) : shares(threads) {}

  std::vector<Share> shares;
  std::vector<std::thread> helpers;
  // Read only while holding a piece, which keeps the job from being replaced.
  void (*call)(const void*, int) = nullptr;
  const void* work = nullptr;
  alignas(64) std::atomic<int> unfinished{0};
  alignas(64) std::atomic<uint32_t> job{0};
  std::atomic<bool> closing{false};

  void take_part(size_t self) {
    int done = 0;
    for (size_t i = 0; i < shares.size(); ++i) {
      Share& share = shares[(self + i) % shares.size()];
      for (int piece; (piece = share.claim()) >= 0; ++done) call(work, piece);
    }
    if (done) unfinished.fetch_sub(done, std::memory_order_release);
  }

  void help(size_t self) {
    for (uint32_t seen = 0;;) {
      const auto bedtime = std::chrono::steady_clock::now() + kSpinTime;
      while (!spin([&] { return job.load(std::memory_order_acquire) != seen; }))
        if (std::chrono::steady_clock::now() > bedtime) job.wait(seen);
      seen = job.load();
      if (closing) return;
      take_part(self);
    }
  }

  void wake() {
    ++job;
    job.notify_all();
  }
};

Pool::Pool(int threads) : state_(new State(threads)) {
  for (int i = 1; i < threads; ++i) state_->helpers.emplace_back([this, i] { state_->help(i); });
}

Pool::~Pool() {
  state_->closing = true;
  state_->wake();
  for (auto& helper : state_->helpers) helper.join();
  delete state_;
}

int Pool::threads() const { return int(state_->shares.size()); }

void Pool::dispatch(int pieces, void (*call)(const void*, int), const void* work) {
  const uint64_t count = state_->shares.size();
  if (pieces <= 1 || count == 1) {
    for (int piece = 0; piece < pieces; ++piece) call(work, piece);
    return;
  }
  state_->call = call;
  state_->work = work;
  state_->unfinished.store(pieces, std::memory_order_relaxed);
  for (uint64_t i = 0; i < count; ++i) {
    const uint64_t begin = pieces * i / count, end = pieces * (i + 1) / count;
    state_->shares[i].range.store(end << 32 | begin, std::memory_order_release);
  }
  state_->wake();
  state_->take_part(0);
  while (!spin([&] { return state_->unfinished.load(std::memory_order_acquire) == 0; })) {
  }
}

float* scratch(size_t floats) {
  struct alignas(64) Line {
    float values[16];
  };
  thread_local std::vector<Line> lines;
  if (lines.size() * 16 < floats) lines.resize(floats / 8 + 1);
  return reinterpret_cast<float*>(lines.data());
}

}  // namespace tailrace

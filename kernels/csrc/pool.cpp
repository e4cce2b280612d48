#include "pool.h"

#include <atomic>
#include <chrono>
#include <cstdint>
#include <thread>
#include <vector>

namespace tailrace {
namespace {

// This is longer than the Python code between two steps takes, so workers sleep only when the
// engine is idle.
constexpr auto kSpinTime = std::chrono::milliseconds(2);
constexpr int kSpinsPerYield = 256;

// Spins briefly and returns true once `ready` does. Otherwise it yields the core and returns false.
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

// A range of pieces, stored as end << 32 | next. Each thread first works through its own range,
// which keeps its reads sequential, and then steals from the other threads' ranges.
struct alignas(64) Range {
  std::atomic<uint64_t> packed{0};

  // Takes the next piece, or returns -1 if none is left.
  int claim() {
    uint64_t seen = packed.load(std::memory_order_relaxed);
    while (uint32_t(seen) < seen >> 32)
      if (packed.compare_exchange_weak(seen, seen + 1, std::memory_order_acquire)) return int(seen);
    return -1;
  }
};

}  // namespace

struct Pool::State {
  explicit State(int threads) : ranges(threads) {}

  std::vector<Range> ranges;
  std::vector<std::thread> workers;
  // A thread may read these two only while it holds a piece, because until that piece is finished
  // `dispatch` cannot replace them.
  void (*call)(const void*, int) = nullptr;
  const void* work = nullptr;
  alignas(64) std::atomic<int> unfinished{0};
  alignas(64) std::atomic<uint32_t> generation{
      0};  // grows with each dispatch, which wakes the workers
  std::atomic<bool> closing{false};

  void run_pieces(size_t self) {
    int done = 0;
    for (size_t i = 0; i < ranges.size(); ++i) {
      Range& range = ranges[(self + i) % ranges.size()];
      for (int piece = range.claim(); piece >= 0; piece = range.claim()) {
        call(work, piece);
        ++done;
      }
    }
    if (done) unfinished.fetch_sub(done, std::memory_order_release);
  }

  void worker_loop(size_t self) {
    for (uint32_t seen = 0;;) {
      const auto sleep_at = std::chrono::steady_clock::now() + kSpinTime;
      while (!spin([&] { return generation.load(std::memory_order_acquire) != seen; }))
        if (std::chrono::steady_clock::now() > sleep_at) generation.wait(seen);
      seen = generation.load();
      if (closing) return;
      run_pieces(self);
    }
  }

  void wake() {
    ++generation;
    generation.notify_all();
  }
};

Pool::Pool(int threads) : state_(new State(threads)) {
  for (int i = 1; i < threads; ++i)
    state_->workers.emplace_back([this, i] { state_->worker_loop(i); });
}

Pool::~Pool() {
  state_->closing = true;
  state_->wake();
  for (auto& worker : state_->workers) worker.join();
  delete state_;
}

int Pool::threads() const { return int(state_->ranges.size()); }

void Pool::dispatch(int pieces, void (*call)(const void*, int), const void* work) {
  const uint64_t count = state_->ranges.size();
  if (pieces <= 1 || count == 1) {
    for (int piece = 0; piece < pieces; ++piece) call(work, piece);
    return;
  }
  state_->call = call;
  state_->work = work;
  state_->unfinished.store(pieces, std::memory_order_relaxed);
  for (uint64_t i = 0; i < count; ++i) {
    const uint64_t begin = pieces * i / count;
    const uint64_t end = pieces * (i + 1) / count;
    state_->ranges[i].packed.store(end << 32 | begin, std::memory_order_release);
  }
  state_->wake();
  state_->run_pieces(0);
  while (!spin([&] { return state_->unfinished.load(std::memory_order_acquire) == 0; })) {
  }
}

Pool& serial_pool() {
  static Pool pool(1);
  return pool;
}

float* scratch(size_t floats, Use use) {
  struct alignas(64) Line {
    float values[16];
  };
  thread_local std::vector<Line> buffers[int(Use::count)];
  std::vector<Line>& lines = buffers[int(use)];
  if (lines.size() * 16 < floats) lines.resize(floats / 8 + 1);
  return reinterpret_cast<float*>(lines.data());
}

}  // namespace tailrace

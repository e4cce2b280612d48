// The thread pool that all kernels share.
//
// Every instruction set compiles this header, and the linker keeps an arbitrary one of the copies
// of an inline function. So the only inline code allowed here is a template over the caller's
// lambda.
#pragma once

#include <cstddef>

namespace tailrace {

class Pool {
 public:
  explicit Pool(int threads);
  ~Pool();
  Pool(const Pool&) = delete;

  int threads() const;

  // Calls work(piece) once for each piece from 0 to `pieces`, on the caller's thread and the
  // pool's. Returns as soon as all pieces are done, even if some threads were never scheduled. Only
  // one thread may call it at a time, and `work` must not call it.
  template <class Work>
  void run(int pieces, const Work& work) {
    dispatch(
        pieces, [](const void* w, int piece) { (*static_cast<const Work*>(w))(piece); }, &work);
  }

 private:
  struct State;
  void dispatch(int pieces, void (*call)(const void*, int), const void* work);
  State* state_;
};

// Returns a pool with no threads of its own, for use inside a piece of another pool's work. Any
// number of threads may use it at once.
Pool& serial_pool();

// A thread has one scratch buffer for each of these uses, which may be nested.
enum class Use { unpacked_panel, piece, outer_piece, parts, whole_op, count };

// Returns the calling thread's own buffer, aligned to a cache line. It is valid until that thread
// calls this function again for the same use.
float* scratch(size_t floats, Use use = Use::piece);

}  // namespace tailrace

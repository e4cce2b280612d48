// The one thread pool. Nothing here may be inline but templates over a caller's own lambda: each
// instruction set includes this file, and the linker would keep any one copy of shared code.
#pragma once

#include <cstddef>

namespace tailrace {

class Pool {
 public:
  explicit Pool(int threads);
  ~Pool();
  Pool(const Pool&) = delete;

  int threads() const;

  // Calls work(piece) once for each piece. Returns when the pieces are done, without waiting for
  // threads that never got a core.
  template <class Work>
  void run(int pieces, const Work& work) {
    dispatch(pieces, [](const void* w, int piece) { (*static_cast<const Work*>(w))(piece); }, &work);
  }

 private:
  struct State;
  void dispatch(int pieces, void (*call)(const void*, int), const void* work);
  State* state_;
};

// The calling thread's own buffer, aligned to a cache line and valid until its next call.
float* scratch(size_t floats);

}  // namespace tailrace

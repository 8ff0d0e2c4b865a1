// Thread groups: the threads that share one task and its workspace.
//
// A kernel is a template over a thread group, which has `get_thread_index()`, `get_thread_count()`
// and a barrier, `synchronize()`. On a GPU the group is a thread block (cuda/thread_block.h). On a
// CPU it is one thread or OpenMP's pool (cpu/parallel.h). In the tests it is host threads under
// sanitizers, which detect data races and out-of-bounds accesses
// (python_tests/native/host_thread_group.h).
#pragma once

#include "common/types.h"

namespace lk {

struct SingleThreadGroup {
  static LK_HOST_DEVICE int get_thread_index() { return 0; }
  static LK_HOST_DEVICE int get_thread_count() { return 1; }
  static LK_HOST_DEVICE void synchronize() {}
  template <class Values, class Combine>
  static LK_HOST_DEVICE void all_reduce(Values&, Combine) {}
};

// Calls f(i) for each i in [first, end), distributed cyclically over `group`. It has no barrier.
template <class ThreadGroup, class F>
LK_HOST_DEVICE void for_each_index(const ThreadGroup& group, int first, int end, F f) {
  for (int i = first + group.get_thread_index(); i < end; i += group.get_thread_count()) f(i);
}

}  // namespace lk

// A thread group of host threads, for running CUDA kernels under sanitizers.
#pragma once

#include <pthread.h>

#include <limits>
#include <thread>
#include <vector>

#include "common/thread_group.h"

namespace lk {

struct HostThreadGroup {
  int thread_index, thread_count;
  pthread_barrier_t* barriers;

  int get_thread_index() const { return thread_index; }
  int get_thread_count() const { return thread_count; }

  // Two barriers alternate. With one, or a mutex, ThreadSanitizer would order a thread that wakes
  // late after all that a faster one has done since, and miss their races.
  void synchronize() const {
    thread_local int parity = 0;
    pthread_barrier_wait(&barriers[parity ^= 1]);
  }
};

// Calls f(group, task, memory) for all tasks, as one block would. `memory` starts as `size` NaNs,
// so that an uninitialized read changes the result.
template <class T, class F>
void launch_on_host(Index task_count, int thread_count, Index size, F f) {
  std::vector<T> memory(size, std::numeric_limits<T>::quiet_NaN());
  pthread_barrier_t barriers[2];
  for (auto& barrier : barriers) pthread_barrier_init(&barrier, nullptr, thread_count);
  std::vector<std::thread> block;
  for (int thread_index = 0; thread_index < thread_count; thread_index++) {
    block.emplace_back([&, group = HostThreadGroup{thread_index, thread_count, barriers}] {
      for (Index task = 0; task < task_count; task++) {
        f(group, task, memory.data());
        group.synchronize();
      }
    });
  }
  for (std::thread& thread : block) thread.join();
  for (auto& barrier : barriers) pthread_barrier_destroy(&barrier);
}

}  // namespace lk

// Parallel loops on the OpenMP runtime that torch has loaded, so that both use one thread pool.
#pragma once

#include <algorithm>
#include <atomic>
#include <vector>

#include "common/thread_group.h"

// GNU OpenMP's entry points, which torch uses too. From `#pragma omp parallel`, Clang would call
// its own runtime, and the two pools would compete.
#ifdef LK_OPENMP
extern "C" {
void GOMP_parallel(void (*function)(void*), void* data, unsigned thread_count, unsigned flags);
void GOMP_barrier();
int omp_get_thread_num();
int omp_get_num_threads();
}
#endif

namespace lk {

#ifdef LK_OPENMP
// Calls f() on all threads, as torch does: GNU OpenMP terminates the threads that a smaller region
// does not use.
template <class F>
void run_parallel_region(F f) {
  GOMP_parallel([](void* data) { (*static_cast<F*>(data))(); }, &f, 0, 0);
}
#endif

// The number of threads, at most `thread_count`, whose wake-up cost `cycles` of work amortizes.
inline int choose_thread_count(double cycles, int thread_count) {
  constexpr double kCyclesPerThread = 15e3;
  return int(std::clamp(cycles / kCyclesPerThread, 1.0, double(std::max(thread_count, 1))));
}

// Calls f(task, thread_index) for each task, in no fixed order. f must not throw.
template <class F>
void parallel_for(Index task_count, [[maybe_unused]] int thread_count, F f) {
#ifdef LK_OPENMP
  // A single thread bypasses OpenMP, whose pool is invalid after a fork into a DataLoader worker.
  if (thread_count > 1 && task_count > 1) {
    const Index chunk_size = ceil_div(task_count, 16 * thread_count);
    std::atomic<Index> next_task = 0;
    run_parallel_region([&] {
      for (const int thread_index = omp_get_thread_num(); thread_index < thread_count;) {
        const Index first = next_task.fetch_add(chunk_size, std::memory_order_relaxed);
        if (first >= task_count) break;
        for (Index task = first; task < std::min(first + chunk_size, task_count); task++)
          f(task, thread_index);
      }
    });
    return;
  }
#endif
  for (Index task = 0; task < task_count; task++) f(task, 0);
}

// As `parallel_for`, but each thread starts with its own range of consecutive tasks, and then helps
// the others. Successive loops over the same rows then find them in the same core's cache, and no
// core prefetches the lines that another is writing.
template <class F>
void parallel_for_ranges(Index task_count, [[maybe_unused]] int thread_count, F f) {
#ifdef LK_OPENMP
  if (thread_count > 1 && task_count > 1) {
    struct alignas(2 * kCacheLineBytes) Counter {
      std::atomic<Index> value = 0;
    };
    std::vector<Counter> started_counts(thread_count);
    run_parallel_region([&] {
      const int thread_index = omp_get_thread_num();
      for (int i = 0; thread_index < thread_count && i < thread_count; i++) {
        const int range = (thread_index + i) % thread_count;
        const Index first = task_count * range / thread_count,
                    end = task_count * (range + 1) / thread_count;
        for (Index task; (task = first + started_counts[range].value++) < end;)
          f(task, thread_index);
      }
    });
    return;
  }
#endif
  for (Index task = 0; task < task_count; task++) f(task, 0);
}

#ifdef LK_OPENMP
struct OpenMpThreadGroup {
  static int get_thread_index() { return omp_get_thread_num(); }
  static int get_thread_count() { return omp_get_num_threads(); }
  static void synchronize() { GOMP_barrier(); }
};
#endif

// Calls f(group) on all threads concurrently. f must not throw.
template <class F>
void run_in_thread_group([[maybe_unused]] int thread_count, F f) {
#ifdef LK_OPENMP
  if (thread_count > 1) {
    run_parallel_region([&] { f(OpenMpThreadGroup{}); });
    return;
  }
#endif
  f(SingleThreadGroup{});
}

}  // namespace lk

// The ridge kernel on a CPU. CMake builds this file once for each instruction set.
#include <optional>

#include "cpu/entry_points.h"
#include "cpu/memory.h"
#include "cpu/simd.h"
#include "ridge/task.h"

namespace lk::LK_ISA {
namespace {

constexpr bool kHas32Registers = LK_VECTOR_BYTES == 64;

// One system per SIMD lane: small systems use all lanes, and their square roots are pipelined.
template <class T>
struct LaneTraits {
  using Real = T;
  using Value = Vec<T>;
  using Register = Vec<T>;
  static constexpr int kPanelRows = kHas32Registers ? 4 : 3, kRegisters = kPanelRows,
                       kStripColumns = kPanelRows;

  static LK_INLINE bool is_any_true(decltype(Value{} < 0) condition) {
    bool result = false;
    LK_UNROLL for (int i = 0; i < kLanes<T>; i++) result |= condition[i] != 0;
    return result;
  }

  static LK_INLINE Value compute_rsqrt(Value value) {
    LK_UNROLL for (int i = 0; i < kLanes<T>; i++) value[i] = std::sqrt(value[i]);
    return 1 / value;
  }
};

// One system, vectorized along its rows, with the register tile of a matrix product.
template <class T>
struct BlockedTraits : ScalarTraits<T> {
  using Register = Vec<T>;
  static constexpr int kRegisters = 3, kStripColumns = kRegisters * kLanes<T>;
  static constexpr int kPanelRows = kHas32Registers ? 8 : kStripColumns % 4 ? 3 : 4;
};

// The right-hand sides that a thread solves together, reusing each block of the factor.
constexpr int kMaxColumnsPerThread = 48;

template <class Traits, class ThreadGroup>
__attribute__((noinline)) void run_task(const RidgeArgs& args, Index task,
                                        typename Traits::Value* workspace, int column_count,
                                        ThreadGroup group) {
  RidgeTask<Traits>(args, task, workspace, column_count).run(group);
}

template <class Traits>
void solve_systems_per_thread(const RidgeArgs& args, Index system_count, int thread_count) {
  const Index task_count = ceil_div(system_count, RidgeTask<Traits>::kSystemsPerTask);
  if (task_count == 0) return;
  thread_count = std::min<Index>(thread_count, task_count);
  const int column_count = std::min<Index>(args.target_count, kMaxColumnsPerThread);
  const Buffer<typename Traits::Value> workspace(
      Cholesky<Traits>::get_workspace_size(args.feature_count, column_count), thread_count);
  parallel_for(task_count, thread_count, [&](Index task, int thread_index) {
    run_task<Traits>(args, task, workspace.get_part(thread_index), column_count,
                     SingleThreadGroup{});
  });
}

template <class Traits>
void solve_systems_cooperatively(const RidgeArgs& args, Index first, int thread_count) {
  const int column_count = std::min<Index>(args.target_count, kMaxColumnsPerThread * thread_count);
  const Buffer<typename Traits::Value> workspace(
      Cholesky<Traits>::get_workspace_size(args.feature_count, column_count));
  run_in_thread_group(thread_count, [&](auto group) {
    for (Index system = first; system < args.get_system_count(); system++) {
      run_task<Traits>(args, system, workspace.get_part(), column_count, group);
      group.synchronize();
    }
  });
}

template <class T>
void solve_systems(const RidgeArgs& args, std::optional<RidgeRoute> route, int thread_count) {
  const Index system_count = args.get_system_count(), F = args.feature_count;
  const double cycles = F * F * (F / 6.0 + args.target_count + 20) / (1.5 * kLanes<T>);
  thread_count = route ? thread_count : choose_thread_count(system_count * cycles, thread_count);
  for (void* solutions : {args.out, args.interleaved_out}) {
    prefault_pages(solutions, system_count * F * args.target_count * sizeof(T), thread_count);
  }
  if (args.gram)
    prefault_pages(args.factors, system_count * F * (F + 1) / 2 * sizeof(T), thread_count);

  // The lanes route has the cost of a gather per entry, and the blocked route that of its padding.
  const bool prefers_lanes =
      F <= 100 && F * args.target_count <= 800 && system_count >= kLanes<T> * thread_count;
  if (route ? route == RidgeRoute::lanes : prefers_lanes)
    return solve_systems_per_thread<LaneTraits<T>>(args, system_count, thread_count);

  // The last system_count % thread_count systems are solved cooperatively if they are large enough
  // to amortize the barriers. Both ways give the same bits.
  constexpr double kBarrierCycles = 2000;
  const double barrier_count = 3.0 * F / BlockedTraits<T>::kStripColumns;
  Index cooperative_count = system_count % thread_count;
  if (cooperative_count * (1.2 * cycles / thread_count + barrier_count * kBarrierCycles) > cycles)
    cooperative_count = 0;
  if (route) cooperative_count = route == RidgeRoute::together ? system_count : 0;
  solve_systems_per_thread<BlockedTraits<T>>(args, system_count - cooperative_count, thread_count);
  if (cooperative_count)
    solve_systems_cooperatively<BlockedTraits<T>>(args, system_count - cooperative_count,
                                                  thread_count);
}

}  // namespace

void run_ridge(const RidgeArgs& args, std::optional<RidgeRoute> route, int thread_count) {
  (args.dtype == Dtype::float64 ? solve_systems<double> : solve_systems<float>)(args, route,
                                                                                thread_count);
}

}  // namespace lk::LK_ISA

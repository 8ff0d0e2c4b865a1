// The entry points of the lag op: parameter conversion and route selection.
#include "cpu/float32_buffers.h"
#include "lag/cpu/fft/scalings.h"
#include "lag/cpu/routes.h"

namespace lk::LK_ISA {
namespace {

template <class Args>
bool run_pass(const LagPlan& plan, Args args) {
  constexpr bool kIsBackward = std::is_same_v<Args, LagBackwardArgs>;
  const int lane_count = plan.dtype == Dtype::float64 ? kLanes<double> : kLanes<float>;
  RouteChoice choice = plan.choose_route(args, lane_count, kIsBackward, true);
  const auto is_direct = [&] { return choice.route == LagRoute::thin && choice.partitions_pairs; };

  // The direct sums convert half-precision parameters in the cache, a pair at a time.
  Float32Buffers buffers(plan.dtype,
                         !is_direct() && std::exchange(args.has_half_parameters, false));
  auto replace_pointers = [&](LagParameters& tensors, bool is_output) {
    const Index pair_count = plan.channel_count * plan.get_pairs_per_channel();
    buffers.replace_pointer(tensors.k, pair_count * plan.get_lag_count(), is_output);
    buffers.replace_pointer(tensors.alpha, pair_count * plan.horizon, is_output);
    buffers.replace_pointer(tensors.beta, pair_count * plan.lookback, is_output);
    buffers.replace_pointer(tensors.bias, plan.channel_count * plan.get_output_size(), is_output);
  };
  replace_pointers(args.parameters, false);
  LagParameters gradients{};
  if constexpr (kIsBackward) {
    replace_pointers(args.gradients, true);
    gradients = args.gradients;
  }

  std::vector<PairScaling> scalings;
  bool has_fallen_back = false;
  if (choice.route == LagRoute::fft) {
    dispatch_compute_type(plan.dtype, [&](auto zero) {
      scalings =
          measure_scalings<decltype(zero)>(plan, args.parameters, gradients, args.thread_count);
    });
    for (const PairScaling& scaling : scalings) has_fallen_back |= scaling.needs_direct;
    if (has_fallen_back) choice = plan.choose_route(args, lane_count, kIsBackward, false);
  }

  int thread_count = choice.thread_count;
  if (is_direct()) {
    run_direct_sums(plan, args, thread_count);
  } else if (choice.route == LagRoute::thin) {
    run_thin_route(plan, args, thread_count);
  } else if (choice.partitions_pairs) {
    run_fft_pair_lanes(plan, args, scalings.data(), thread_count);
  } else {
    // Each thread gets scratch memory, so use no more threads than there can be tasks.
    const Index tile_count = plan.channel_count * ceil_div(args.row_count, lane_count);
    thread_count =
        std::clamp<Index>(tile_count * std::max(plan.maps_in, plan.maps_out), 1, thread_count);
    choice.route == LagRoute::fft ? run_fft_route(plan, args, scalings.data(), thread_count)
                                  : run_dense_route(plan, args, thread_count);
  }
  buffers.store_outputs();
  return has_fallen_back;
}

}  // namespace

bool run_lag_forward(const LagPlan& plan, const LagForwardArgs& args) {
  return run_pass(plan, args);
}
bool run_lag_backward(const LagPlan& plan, const LagBackwardArgs& args) {
  return run_pass(plan, args);
}

}  // namespace lk::LK_ISA

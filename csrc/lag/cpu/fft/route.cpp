// The entry points of the FFT route.
#include "lag/cpu/fft/backward.h"
#include "lag/cpu/fft/forward.h"
#include "lag/cpu/fft/network.h"
#include "lag/cpu/routes.h"

namespace lk::LK_ISA {

void run_fft_route(const LagPlan& plan, const LagForwardArgs& args, const PairScaling* scalings,
                   int thread_count) {
  dispatch_compute_type(plan.dtype, [&](auto zero) {
    FftForward<decltype(zero)>(plan, args, scalings, thread_count).run();
  });
}

void run_fft_route(const LagPlan& plan, const LagBackwardArgs& args, const PairScaling* scalings,
                   int thread_count) {
  dispatch_compute_type(plan.dtype, [&](auto zero) {
    FftBackward<decltype(zero)>(plan, args, scalings, thread_count).run();
  });
}

std::optional<double> run_lag_network(const NetworkArgs& args) { return FftNetwork(args).run(); }

}  // namespace lk::LK_ISA

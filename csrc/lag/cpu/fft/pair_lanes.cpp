// The entry points of the FFT route for few rows.
#include "lag/cpu/fft/pair_lanes.h"

#include "lag/cpu/routes.h"

namespace lk::LK_ISA {

template <class Args>
void run_fft_pair_lanes(const LagPlan& plan, const Args& args, const PairScaling* scalings,
                        int thread_count) {
  dispatch_compute_type(plan.dtype, [&](auto zero) {
    PairLanes<decltype(zero)>(plan, args, scalings, thread_count).run(args);
  });
}

template void run_fft_pair_lanes(const LagPlan&, const LagForwardArgs&, const PairScaling*, int);
template void run_fft_pair_lanes(const LagPlan&, const LagBackwardArgs&, const PairScaling*, int);

}  // namespace lk::LK_ISA

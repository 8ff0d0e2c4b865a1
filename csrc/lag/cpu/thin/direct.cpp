// The entry point of the thin route for few rows.
#include "lag/cpu/thin/direct.h"

#include "lag/cpu/routes.h"

namespace lk::LK_ISA {

template <class Args>
void run_direct_sums(const LagPlan& plan, const Args& args, int thread_count) {
  dispatch_compute_type(plan.dtype, [&](auto zero) {
    DirectSums<decltype(zero)>(plan, args, thread_count).run(args);
  });
}

template void run_direct_sums(const LagPlan&, const LagForwardArgs&, int);
template void run_direct_sums(const LagPlan&, const LagBackwardArgs&, int);

}  // namespace lk::LK_ISA

// The entry points of the thin route.
#include "lag/cpu/routes.h"
#include "lag/cpu/thin/backward.h"
#include "lag/cpu/thin/forward.h"

namespace lk::LK_ISA {

void run_thin_route(const LagPlan& plan, const LagForwardArgs& args, int thread_count) {
  dispatch_compute_type(
      plan.dtype, [&](auto zero) { ThinForward<decltype(zero)>(plan, args, thread_count).run(); });
}

void run_thin_route(const LagPlan& plan, const LagBackwardArgs& args, int thread_count) {
  dispatch_compute_type(
      plan.dtype, [&](auto zero) { ThinBackward<decltype(zero)>(plan, args, thread_count).run(); });
}

}  // namespace lk::LK_ISA

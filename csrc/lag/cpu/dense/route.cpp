// The entry points of the dense route.
#include "lag/cpu/dense/backward.h"
#include "lag/cpu/dense/forward.h"
#include "lag/cpu/routes.h"

namespace lk::LK_ISA {

void run_dense_route(const LagPlan& plan, const LagForwardArgs& args, int thread_count) {
  dispatch_compute_type(
      plan.dtype, [&](auto zero) { DenseForward<decltype(zero)>(plan, args, thread_count).run(); });
}

void run_dense_route(const LagPlan& plan, const LagBackwardArgs& args, int thread_count) {
  dispatch_compute_type(plan.dtype, [&](auto zero) {
    DenseBackward<decltype(zero)>(plan, args, thread_count).run();
  });
}

}  // namespace lk::LK_ISA

// The entry point of the causal convolution.
#include "conv/cpu/pass.h"
#include "cpu/entry_points.h"

namespace lk::LK_ISA {

bool run_conv(const ConvPlan& plan, const ConvArgs& args) {
  bool has_fallen_back = false;
  dispatch_compute_type(
      plan.dtype, [&](auto zero) { has_fallen_back = ConvPass<decltype(zero)>(plan, args).run(); });
  return has_fallen_back;
}

}  // namespace lk::LK_ISA

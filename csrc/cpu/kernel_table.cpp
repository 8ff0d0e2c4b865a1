// The table of CPU kernels for one instruction set.
#include "cpu/entry_points.h"

namespace lk {

// Constant-initialized: a constructor would run this instruction set at import, on any processor.
extern const CpuKernels LK_KERNELS;
constexpr CpuKernels LK_KERNELS = {
    LK_NAME,
    LK_ISA::run_lag_forward,
    LK_ISA::run_lag_backward,
    LK_ISA::run_lag_network,
    LK_ISA::run_conv,
    LK_ISA::run_adaptation_forward,
    LK_ISA::run_adaptation_backward,
    LK_ISA::run_encoder_forward,
    LK_ISA::run_encoder_backward,
    LK_ISA::run_linear_forward,
    LK_ISA::run_linear_backward,
    LK_ISA::run_mix_forward,
    LK_ISA::run_mix_backward,
    LK_ISA::run_revin,
    LK_ISA::run_ridge,
};

}  // namespace lk

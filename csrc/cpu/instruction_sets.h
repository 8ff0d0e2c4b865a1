// Run-time selection among the builds of the CPU kernels, one for each instruction set.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "adaptation/arguments.h"
#include "conv/plan.h"
#include "encoder/arguments.h"
#include "lag/network.h"
#include "linear/arguments.h"
#include "mix/arguments.h"
#include "revin/arguments.h"
#include "ridge/arguments.h"

namespace lk {

struct CpuKernels {
  const char* name;
  bool (*run_lag_forward)(const LagPlan&, const LagForwardArgs&);
  bool (*run_lag_backward)(const LagPlan&, const LagBackwardArgs&);
  std::optional<double> (*run_lag_network)(const NetworkArgs&);
  bool (*run_conv)(const ConvPlan&, const ConvArgs&);
  void (*run_adaptation_forward)(const AdaptationArgs&);
  void (*run_adaptation_backward)(const AdaptationArgs&);
  void (*run_encoder_forward)(const EncoderArgs&);
  void (*run_encoder_backward)(const EncoderArgs&);
  void (*run_linear_forward)(const LinearForwardArgs&);
  void (*run_linear_backward)(const LinearBackwardArgs&);
  void (*run_mix_forward)(const MixForwardArgs&);
  void (*run_mix_backward)(const MixBackwardArgs&);
  void (*run_revin)(const RevinArgs&);
  void (*run_ridge)(const RidgeArgs&, std::optional<RidgeRoute>, int thread_count);
};

// The builds that this processor supports, fastest first.
std::vector<const CpuKernels*> get_supported_kernels();

// Throws std::runtime_error if this processor does not support the instruction set `name`.
const CpuKernels& get_kernels_by_name(const std::string& name);

}  // namespace lk

// The entry points of the CPU kernels for one instruction set. Each op defines its own.
#pragma once

#include "cpu/instruction_sets.h"

namespace lk::LK_ISA {

// Both return whether the FFT would be inaccurate for the parameters, so that another route ran.
bool run_lag_forward(const LagPlan& plan, const LagForwardArgs& args);
bool run_lag_backward(const LagPlan& plan, const LagBackwardArgs& args);

// Returns the sum of the squared errors, or nothing if the FFT would be inaccurate for a layer.
std::optional<double> run_lag_network(const NetworkArgs& args);

// Returns whether the FFT would be inaccurate for a filter, so that direct sums ran.
bool run_conv(const ConvPlan& plan, const ConvArgs& args);

void run_adaptation_forward(const AdaptationArgs& args);
void run_adaptation_backward(const AdaptationArgs& args);

void run_encoder_forward(const EncoderArgs& args);
void run_encoder_backward(const EncoderArgs& args);

void run_linear_forward(const LinearForwardArgs& args);
void run_linear_backward(const LinearBackwardArgs& args);

void run_mix_forward(const MixForwardArgs& args);
void run_mix_backward(const MixBackwardArgs& args);

void run_revin(const RevinArgs& args);

void run_ridge(const RidgeArgs& args, std::optional<RidgeRoute> route, int thread_count);

// Calls f with a zero of the compute type for `dtype`.
template <class F>
void dispatch_compute_type(Dtype dtype, F f) {
  dtype == Dtype::float64 ? f(0.0) : f(0.0f);
}

}  // namespace lk::LK_ISA

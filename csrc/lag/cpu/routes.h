// The CPU routes of the lag op. Each is defined in the route.cpp of its directory.
#pragma once

#include "cpu/entry_points.h"

namespace lk {
struct PairScaling;
}

namespace lk::LK_ISA {

// `scalings` has an entry for each pair of each channel.
void run_fft_route(const LagPlan& plan, const LagForwardArgs& args, const PairScaling* scalings,
                   int thread_count);
void run_fft_route(const LagPlan& plan, const LagBackwardArgs& args, const PairScaling* scalings,
                   int thread_count);
template <class Args>
void run_fft_pair_lanes(const LagPlan& plan, const Args& args, const PairScaling* scalings,
                        int thread_count);

void run_dense_route(const LagPlan& plan, const LagForwardArgs& args, int thread_count);
void run_dense_route(const LagPlan& plan, const LagBackwardArgs& args, int thread_count);

void run_thin_route(const LagPlan& plan, const LagForwardArgs& args, int thread_count);
void run_thin_route(const LagPlan& plan, const LagBackwardArgs& args, int thread_count);
// Unlike the others, it accepts `has_half_parameters`.
template <class Args>
void run_direct_sums(const LagPlan& plan, const Args& args, int thread_count);

}  // namespace lk::LK_ISA

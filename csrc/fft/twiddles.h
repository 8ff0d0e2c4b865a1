// The twiddles of the right-angle FFT (see plan.h).
#pragma once

#include "fft/butterfly.h"

namespace lk {

// A block's angle is arg(c) / 2 pi. The first pass has one block, with c = i.
constexpr double kRootAngle = 0.25;

// The angle of the block that holds point `start`, after `pass` splits a block of `angle`.
template <class Pass, class Position>
LK_HOST_DEVICE double get_child_angle(double angle, Pass pass, Position start) {
  return (angle - start / pass.stride % pass.radix) / pass.radix;
}

template <class T>
LK_HOST_DEVICE Complex<T> compute_twiddle(double angle, int r, int radix) {
  const double half_turns = 2 * angle * r / radix;
#ifdef __CUDACC__
  return {T(cospi(half_turns)), T(sinpi(half_turns))};  // cos and sin would need local memory
#else
  return {T(std::cos(M_PI * half_turns)), T(std::sin(M_PI * half_turns))};
#endif
}

}  // namespace lk

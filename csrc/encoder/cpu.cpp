// The entry points of the fused encoder layer.
#include "cpu/entry_points.h"
#include "encoder/backward.h"
#include "encoder/forward.h"

namespace lk::LK_ISA {

void run_encoder_forward(const EncoderArgs& args) {
  dispatch_compute_type(args.dtype, [&](auto zero) { EncoderForward<decltype(zero)>(args).run(); });
}

void run_encoder_backward(const EncoderArgs& args) {
  dispatch_compute_type(args.dtype,
                        [&](auto zero) { EncoderBackward<decltype(zero)>(args).run(); });
}

}  // namespace lk::LK_ISA

// The entry points of the fused linear layer.
#include "cpu/entry_points.h"
#include "linear/layer.h"

namespace lk::LK_ISA {

template class DenseForward<float>;
template class DenseForward<double>;
template class DenseBackward<float>;
template class DenseBackward<double>;

void run_linear_forward(const LinearForwardArgs& args) {
  dispatch_compute_type(args.dtype,
                        [&](auto zero) { LinearLayer<decltype(zero)>(args).run(args); });
}

void run_linear_backward(const LinearBackwardArgs& args) {
  dispatch_compute_type(args.dtype,
                        [&](auto zero) { LinearLayer<decltype(zero)>(args).run(args); });
}

}  // namespace lk::LK_ISA

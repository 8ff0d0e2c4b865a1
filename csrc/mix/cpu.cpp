// The entry points of the mixer.
#include "cpu/entry_points.h"
#include "cpu/float32_buffers.h"
#include "mix/backward.h"
#include "mix/forward.h"

namespace lk::LK_ISA {

template class MixerForward<float>;
template class MixerForward<double>;
template class MixerBackward<float>;
template class MixerBackward<double>;

namespace {

template <template <class> class Pass, class Args>
void run_pass(Args args) {
  Float32Buffers buffers(args.dtype, args.has_half_parameters);
  auto replace_pointers = [&](void*& logits, void*& bases, bool is_output) {
    buffers.replace_pointer(logits, args.row_count * args.basis_count, is_output);
    buffers.replace_pointer(bases, args.basis_count * args.patch_count * args.patch_count,
                            is_output);
  };
  replace_pointers(args.logits, args.bases, false);
  if constexpr (std::is_same_v<Args, MixBackwardArgs>) {
    replace_pointers(args.dlogits, args.dbases, true);
  }
  dispatch_compute_type(args.dtype, [&](auto zero) { Pass<decltype(zero)>(args).run(); });
  buffers.store_outputs();
}

}  // namespace

void run_mix_forward(const MixForwardArgs& args) { run_pass<MixerForward>(args); }
void run_mix_backward(const MixBackwardArgs& args) { run_pass<MixerBackward>(args); }

}  // namespace lk::LK_ISA

// The fused encoder layer for Python.
#include "common/bindings.h"

namespace lk {
namespace {

class CpuEncoder {
 public:
  // x, prior, bases, the weight and the bias of each of the six dense layers, and the seeds.
  using Addresses = std::array<Address, 16>;

  // `sizes` are the first fields of `EncoderSizes`. `dropouts` are the threshold and the keep scale
  // of the embedding, the mixer, `widen` and `narrow`, or None where nothing is dropped.
  CpuEncoder(const std::array<Index, 12>& sizes, bool has_mixer_residual, Dtype dtype,
             const std::array<std::optional<std::pair<int32_t, double>>, 4>& dropouts,
             const std::string& instruction_set)
      : kernels_(get_kernels_by_name(instruction_set)),
        sizes_(std::apply(
            [&](auto... size) { return EncoderSizes{size..., has_mixer_residual, dtype}; }, sizes)),
        dropouts_(dropouts) {
    if (get_element_bytes(dtype) == 2)
      throw std::invalid_argument("the encoder kernel has no half precision");
  }

  void forward(int thread_count, const Addresses& inputs, Address saved, Address y) const {
    kernels_.run_encoder_forward(create_args(thread_count, inputs, saved, y, {}));
  }

  void backward(int thread_count, const Addresses& inputs, Address saved, Address grad,
                const Addresses& gradients) const {
    kernels_.run_encoder_backward(create_args(thread_count, inputs, saved, grad, gradients));
  }

 private:
  EncoderArgs create_args(int thread_count, const Addresses& inputs, Address saved, Address y,
                          const Addresses& gradients) const {
    Dropout dropouts[4] = {};
    const auto* seed = static_cast<const int64_t*>(cast_address(inputs.back()));
    for (int i = 0; i < 4; i++) {
      if (dropouts_[i]) dropouts[i] = {seed++, dropouts_[i]->first, dropouts_[i]->second};
    }
    auto create_layer = [&](int index, Index input_size, Index output_size, Dropout dropout = {},
                            Activation activation = Activation::none) {
      const int weight = 3 + 2 * index, bias = weight + 1;
      return DenseParameters{input_size,
                             output_size,
                             activation,
                             dropout,
                             cast_address(inputs[weight]),
                             cast_address(inputs[bias]),
                             cast_address(gradients[weight]),
                             cast_address(gradients[bias])};
    };
    const Index width = sizes_.width;
    return {sizes_,
            thread_count,
            create_layer(0, sizes_.input_size, width, dropouts[0]),
            create_layer(1, width, sizes_.router_size),
            create_layer(2, sizes_.router_size, sizes_.basis_count),
            create_layer(3, width, width),
            create_layer(4, width, sizes_.hidden_size, dropouts[2], Activation::gelu),
            create_layer(5, sizes_.hidden_size, width, dropouts[3]),
            dropouts[1],
            cast_address(inputs[0]),
            cast_address(inputs[1]),
            cast_address(inputs[2]),
            cast_address(saved),
            cast_address(y),
            cast_address(gradients[0]),
            cast_address(gradients[1]),
            cast_address(gradients[2])};
  }

  const CpuKernels& kernels_;
  const EncoderSizes sizes_;
  const std::array<std::optional<std::pair<int32_t, double>>, 4> dropouts_;
};

}  // namespace

void bind_encoder(py::module_& module) {
  py::class_<CpuEncoder>(module, "CpuEncoder")
      .def(py::init<const std::array<Index, 12>&, bool, Dtype,
                    const std::array<std::optional<std::pair<int32_t, double>>, 4>&,
                    const std::string&>())
      .def("forward", &CpuEncoder::forward, ReleaseGil())
      .def("backward", &CpuEncoder::backward, ReleaseGil());
}

}  // namespace lk

// Instantiates the large templates that several ops call, so that each is compiled once.
#include "cpu/gemm.h"

#include "cpu/dot_products.h"

namespace lk::LK_ISA {

template void multiply_matrices(GemmArgs<float>, Index);
template void multiply_matrices(GemmArgs<double>, Index);
template void multiply_streamed(GemmArgs<float>, Index);
template void multiply_streamed(GemmArgs<double>, Index);
template void add_dot_products(const DotProductArgs<float>&, Index, Index);
template void add_dot_products(const DotProductArgs<double>&, Index, Index);
template MatrixView<float> copy_rows(TensorRows, MatrixView<float>);
template MatrixView<double> copy_rows(TensorRows, MatrixView<double>);

}  // namespace lk::LK_ISA

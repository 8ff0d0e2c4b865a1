#include "cpu/instruction_sets.h"

#include <stdexcept>

namespace lk {

// Each is defined by its build of kernel_table.cpp, and null if CMake has omitted that.
extern const CpuKernels portable_kernels __attribute__((weak)), avx2_kernels __attribute__((weak)),
    avx512_kernels __attribute__((weak));

std::vector<const CpuKernels*> get_supported_kernels() {
  std::vector<const CpuKernels*> supported;
#ifdef __x86_64__
  // These also check that the operating system saves the wide registers.
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) {
    if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512dq") &&
        __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512vl")) {
      supported.push_back(&avx512_kernels);
    }
    supported.push_back(&avx2_kernels);
  }
#endif
  supported.push_back(&portable_kernels);
  supported.erase(std::remove(supported.begin(), supported.end(), nullptr), supported.end());
  return supported;
}

const CpuKernels& get_kernels_by_name(const std::string& name) {
  for (const CpuKernels* kernels : get_supported_kernels()) {
    if (name == kernels->name) return *kernels;
  }
  throw std::runtime_error("back end 'cpu' cannot run: this processor lacks " + name);
}

}  // namespace lk

// Launches CUDA kernels for Python. A launch through ctypes would take a microsecond longer.
#include "common/bindings.h"

namespace lk {
namespace {

// Kernels that run in order, and all take one struct: a call's addresses, then constant fields.
class KernelSequence {
 public:
  struct Launch {
    Address function;
    unsigned block_count, thread_count, shared_bytes;
  };

  // `driver` has the addresses of cuLaunchKernel, cuCtxPushCurrent and cuCtxPopCurrent, so that
  // this module need not link to the driver.
  KernelSequence(const std::array<Address, 3>& driver, Address context,
                 const std::vector<std::array<Address, 4>>& launches, const std::string& fields)
      : launch_kernel_(reinterpret_cast<LaunchKernel>(driver[0])),
        push_context_(reinterpret_cast<int (*)(Address)>(driver[1])),
        pop_context_(reinterpret_cast<int (*)(Address*)>(driver[2])),
        context_(context),
        fields_(fields) {
    for (const auto& [function, block_count, thread_count, shared_bytes] : launches) {
      launches_.push_back(
          {function, unsigned(block_count), unsigned(thread_count), unsigned(shared_bytes)});
    }
  }

  // Returns the driver's status.
  int launch_kernels(Address stream, const std::vector<Address>& addresses) const {
    std::string arguments(reinterpret_cast<const char*>(addresses.data()),
                          addresses.size() * sizeof(Address));
    void* parameters[] = {arguments.append(fields_).data()};
    // The thread may have no context yet, or another device's.
    int status = push_context_(context_);
    if (status) return status;
    for (const Launch& kernel : launches_) {
      status = launch_kernel_(kernel.function, kernel.block_count, 1, 1, kernel.thread_count, 1, 1,
                              kernel.shared_bytes, stream, parameters, nullptr);
      if (status) break;
    }
    Address popped_context;
    pop_context_(&popped_context);
    return status;
  }

 private:
  using LaunchKernel = int (*)(Address, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned,
                               unsigned, Address, void**, void**);
  const LaunchKernel launch_kernel_;
  int (*const push_context_)(Address);
  int (*const pop_context_)(Address*);
  const Address context_;
  const std::string fields_;
  std::vector<Launch> launches_;
};

}  // namespace

void bind_cuda_launch(py::module_& module) {
  py::class_<KernelSequence>(module, "KernelSequence")
      .def(py::init<const std::array<Address, 3>&, Address,
                    const std::vector<std::array<Address, 4>>&, const std::string&>())
      .def("launch_kernels", &KernelSequence::launch_kernels, ReleaseGil());
}

}  // namespace lk

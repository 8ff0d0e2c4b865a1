// Float32 copies of half-precision parameters and their gradients, for the duration of one call.
// Casts in torch would take several times as long as a small call.
#pragma once

#include <vector>

#include "cpu/memory.h"
#include "cpu/row_copy.h"

namespace lk::LK_ISA {

class Float32Buffers {
 public:
  // Unless `is_enabled`, its methods do nothing.
  Float32Buffers(Dtype dtype, bool is_enabled) : dtype_(dtype), is_enabled_(is_enabled) {}

  // Points `data`, unless it is null, to a float32 buffer. An input is converted now, and an output
  // in `store_outputs`.
  void replace_pointer(void*& data, Index count, bool is_output) {
    if (!is_enabled_ || !data) return;
    const Entry& entry = entries_.emplace_back(
        Entry{{data, dtype_, 0, 1, count, count}, Buffer<float>(count + kLanes<float>), is_output});
    if (!is_output) copy_rows(entry.rows, entry.get_matrix());
    data = entry.buffer.get_part();
  }

  void store_outputs() const {
    for (const Entry& entry : entries_) {
      if (!entry.is_output) continue;
      prefault_pages(entry.rows.data, entry.rows.length * get_element_bytes(dtype_), 1);
      store_rows(entry.get_matrix(), entry.rows);
    }
  }

 private:
  struct Entry {
    TensorRows rows;
    Buffer<float> buffer;
    bool is_output;

    MatrixView<float> get_matrix() const { return {buffer.get_part(), 0}; }
  };

  const Dtype dtype_;
  const bool is_enabled_;
  std::vector<Entry> entries_;
};

}  // namespace lk::LK_ISA

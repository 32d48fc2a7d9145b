#pragma once

#include "weights/pack/kernels/arguments.cuh"

namespace sluice::device {

/// The stored row that becomes one channel, with its columns in packed order. Past the edges its
/// codes are zero.
class Channel {
 public:
  Channel(const PackArguments& arguments, int channel)
      : order_(arguments.packed.order),
        length_(channel < arguments.packed.n ? arguments.packed.k : 0),
        matrix_(arguments.matrices),
        row_(length_ > 0 ? source_row(channel, arguments.packed.n, arguments.in_halves) : 0) {
    while (row_ >= matrix_->n) row_ -= matrix_++->n;
  }

  [[nodiscard]] bool has(int k) const { return k < length_; }
  [[nodiscard]] bool has_row_scale() const { return format_has<Scaling::Row>(matrix_->format); }
  [[nodiscard]] uint32_t code(int k) const {
    return has_stand_in_ ? stand_in_ : has(k) ? matrix_->code(row_, column(k)) : 0;
  }
  [[nodiscard]] int zero(int k) const { return has(k) ? matrix_->zero(row_, column(k)) : 0; }
  [[nodiscard]] int scale_byte(int k) const { return has(k) ? matrix_->scale_byte(row_, k) : 0; }
  [[nodiscard]] float scale(int k) const { return has(k) ? matrix_->scale(row_, column(k)) : 0; }

  /// All the scales that hold for the whole row.
  [[nodiscard]] double global() const {
    return matrix_->global() * (has_row_scale() ? scale(0) : 1);
  }

  // For unpacking.
  /// What code() then gives for any column.
  void stand_in(uint32_t code) {
    has_stand_in_ = true;
    stand_in_ = code;
  }
  void store(int k, uint32_t code) const { matrix_->store_code(row_, column(k), code); }

 private:
  [[nodiscard]] int column(int k) const { return order_ != nullptr ? order_[k] : k; }

  const int* order_;
  int length_;
  const StoredMatrix* matrix_;
  int row_;
  bool has_stand_in_ = false;
  uint32_t stand_in_ = 0;
};

}  // namespace sluice::device

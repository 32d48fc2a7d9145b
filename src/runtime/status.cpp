#include "sluice/runtime/status.hpp"

#include "core/fail.hpp"
#include "device/faults.cuh"
#include "runtime/operands.hpp"

namespace sluice {

static_assert(static_cast<uint32_t>(device::Fault::SequenceLength) ==
              static_cast<uint32_t>(Fault::SequenceLength));

std::string_view describe(Fault fault) {
  switch (fault) {
    case Fault::MatrixIndex: return "a matrix index or an expert id is neither in the bank nor -1";
    case Fault::RowCount: return "a group's row count is negative or past the maximum";
    case Fault::RowOffset: return "a group's rows lie outside the operands";
    case Fault::PageId: return "a page or a slot lies outside the cache";
    case Fault::SequenceLength: return "a length or a start is out of order or past the maximum";
  }
  return "unknown";
}

Status::Status(const Stream& stream) : stream_(stream) {
  require_not_capturing("Status", stream);
  bits_ = stream.allocate(DType::U32, {1});
  stream.fill_bytes(bits_, 0);
}

std::vector<Fault> Status::take_blocking() const {
  uint32_t bits = 0;
  stream_.copy_blocking(TensorView::contiguous(&bits, DType::U32, {1}), bits_);
  if (bits != 0) stream_.fill_bytes(bits_, 0);
  std::vector<Fault> faults;
  for (; bits != 0; bits &= bits - 1) faults.push_back(static_cast<Fault>(bits & -bits));
  return faults;
}

void Status::check_blocking() const {
  std::string causes;
  for (const Fault fault : take_blocking()) {
    causes += concat(causes.empty() ? "" : "; ", describe(fault));
  }
  require(causes.empty(), "status: work was skipped, because ", causes);
}

}  // namespace sluice

#include "core/fail.hpp"
#include "ops/dequantize/row_reader.hpp"
#include "runtime/operands.hpp"
#include "sluice/ops/embedding.hpp"
#include "weights/pack/packed_state.hpp"

namespace sluice {

struct detail::EmbeddingState {
  EmbeddingSpec spec;
  RowReader reader;
  Status status;
};

EmbeddingPlan::EmbeddingPlan(const Stream& stream, const EmbeddingSpec& spec)
    : Handle(std::make_shared<detail::EmbeddingState>(detail::EmbeddingState{
          spec, {stream, spec.format, spec.output}, {stream, "EmbeddingPlan", spec.poll_faults}})) {
}

void EmbeddingPlan::precompile(const EmbeddingSpec& spec, const DeviceProperties& device) {
  RowReader::precompile(spec.format, spec.output, device);
}

void EmbeddingPlan::execute(const Stream& stream, const EmbeddingOperands& operands) const {
  const auto& [table, ids, output] = operands;
  require(ids.rank() == 1 &&
              (ids.dtype == DType::I32 || ids.dtype == DType::U32 || ids.dtype == DType::I64),
          "ids: expected a vector of i32, u32 or i64, got ", ids);
  require(ids.shape[0] <= kMaxExtent, "ids: expected at most 2^30, got ", ids);
  require_rows("ids", ids, stream.device(), byte_size(ids.dtype, 1));
  backend().reader.execute(stream, "table", table, output, LookUp{ids, backend().status});
}

const EmbeddingSpec& EmbeddingPlan::spec() const { return backend().spec; }

const Status& EmbeddingPlan::status() const { return backend().status; }

}  // namespace sluice

#include <algorithm>

#include "formats/matrix_copy.hpp"
#include "runtime/cuda/memory.hpp"
#include "runtime/operands.hpp"
#include "sluice/runtime/context.hpp"
#include "weights/pack/gpu_layout.hpp"
#include "weights/pack/host_layout.hpp"
#include "weights/pack/kernels/arguments.cuh"
#include "weights/stored/stored.hpp"

namespace sluice {
namespace {

using detail::PackedState;

PackedState::Uniformity uniformity_of(const std::vector<MatrixView>& matrices) {
  return {.has_one_factor = matrices.size() == 1 && matrices[0].scales.size() == 1,
          .has_unit_factor = std::ranges::none_of(matrices,
                                                  [](const MatrixView& matrix) {
                                                    return scaling(matrix.format) == Scaling::Row ||
                                                           matrix.global_scale.is_set();
                                                  }),
          .has_whole_blocks =
              std::all_of(matrices.begin(), matrices.end() - 1,
                          [](const MatrixView& matrix) { return matrix.n() % kFp8Block == 0; })};
}

std::shared_ptr<PackedState> state_in(const TensorView& bytes, const WeightSpec& spec,
                                      int64_t matrices) {
  auto state = std::make_shared<PackedState>(PackedState{spec, matrices, bytes});
  if (!bytes.device.is_host()) state->packed = gpu_layout(spec, matrices, bytes.data).packed;
  return state;
}

int64_t room_for(const WeightSpec& spec, int64_t matrices, Device device) {
  return device.is_host() ? checked_mul(std::max<int64_t>(matrices, 1),
                                        host_packed_bytes(spec, device::kMaxJoined, true))
                          : gpu_layout(spec, matrices).size_bytes;
}

std::shared_ptr<PackedState> wrap_bytes(const TensorView& bytes, const WeightSpec& spec,
                                        int64_t matrices, int64_t room) {
  require(bytes.dtype == DType::U8 && bytes.shape == Dims{room}, "bytes: expected u8[", room,
          "], got ", bytes);
  require_rows("bytes", bytes, bytes.device, bytes.device.is_host() ? 16 : 256);
  auto state = state_in(bytes, spec, matrices);
  state->uniformity.has_unit_factor = is_plain(spec.format) && matrices == 0;
  return state;
}

void write_weights(const Stream& stream, const PackedState& state, int64_t first,
                   const std::vector<Joined>& weights) {
  if (!stream.device().is_host()) return pack_on_gpu(stream, state, first, weights);
  for (const Joined& weight : weights) store_on_host(state, first++, weight.matrices);
}

std::shared_ptr<const PackedState> pack_all(const Stream& stream,
                                            const std::vector<Joined>& weights, int64_t matrices) {
  const WeightSpec& spec = weights[0].spec;
  const bool is_host = stream.device().is_host();
  if (!is_host) require_supported(stream.context().properties());
  const bool is_swizzled = std::ranges::any_of(weights, [](const Joined& weight) {
    return std::ranges::count(weight.matrices, ScaleLayout::Swizzled, &MatrixView::scale_layout) >
           0;
  });
  const int64_t size =
      is_host ? std::ssize(weights) *
                    host_packed_bytes(spec, std::ssize(weights[0].matrices), is_swizzled)
              : room_for(spec, matrices, stream.device());
  const auto state = state_in(stream.allocate(DType::U8, {size}), spec, matrices);
  if (matrices == 0 && dequantizer_of(spec).tile.is_plain())
    state->uniformity = uniformity_of(weights[0].matrices);
  write_weights(stream, *state, 0, weights);
  if (!is_host) static_cast<cuda::Allocation&>(*state->bytes.owner).mark_ready();
  return state;
}

/// Checks that the matrices could be the weight, or that matrix of the bank.
Joined join_like(const char* call, const Stream& stream, const PackedState* state, int64_t index,
                 const std::vector<MatrixView>& matrices) {
  require(state != nullptr, "weight: expected a packed one, got none");
  require_not_capturing(call, stream);
  require_device("weight", state->bytes.device, stream.device());
  require_range("index", index, 0, std::max<int64_t>(state->matrices, 1) - 1);
  const WeightSpec& spec = state->spec;
  Joined joined = join(stream, matrices, {spec.activation, spec.gating});
  if (spec.act_order) joined.take_order();
  require(joined.spec == spec, "matrices: expected ", spec, ", got ", joined.spec);
  return joined;
}

void repack_one(const Stream& stream, const PackedState* state, int64_t index,
                const std::vector<MatrixView>& matrices) {
  const Joined joined = join_like("repack", stream, state, index, matrices);
  require_writable("weight", state->bytes);
  // A graph may have chosen cuBLASLt for the way that the old scales were laid out.
  const auto [had, has] = std::pair(state->uniformity, uniformity_of(matrices));
  require(had.has_one_factor <= has.has_one_factor && had.has_unit_factor <= has.has_unit_factor &&
              had.has_whole_blocks <= has.has_whole_blocks,
          "matrices: expected the parts and the kinds of scales that the weight has, got others");
  write_weights(stream, *state, index, {joined});
}

void unpack_one(const Stream& stream, const PackedState* state, int64_t index,
                const std::vector<MatrixView>& matrices) {
  const Joined joined = join_like("unpack", stream, state, index, matrices);
  for (const MatrixView& matrix : matrices) {
    require_rows("codes", matrix.codes, stream.device(), 1);
    require_writable("codes", matrix.codes);
    require_disjoint("codes", matrix.codes, "weight", state->bytes);
  }
  if (!stream.device().is_host()) return unpack_on_gpu(stream, *state, index, joined);
  const std::vector<MatrixView> stored = host_matrices(*state, index);
  const auto is_like = [](const MatrixView& a, const MatrixView& b) {
    return as_bytes(a.codes).shape == as_bytes(b.codes).shape && a.int4_layout == b.int4_layout;
  };
  require(std::ranges::equal(matrices, stored, is_like),
          "matrices: expected the shapes and layouts that were packed, got others");
  for (size_t i = 0; i < stored.size(); ++i)
    copy_matrix(as_bytes(matrices[i].codes), as_bytes(stored[i].codes));
}

}  // namespace

int64_t packed_bytes(const WeightSpec& spec, Device device) {
  validate(spec);
  return room_for(spec, 0, device);
}

int64_t packed_bytes(const BankSpec& spec, Device device) {
  validate(spec);
  return room_for(spec.weight, spec.matrices, device);
}

PackedWeight::PackedWeight(const WeightSpec& spec, const TensorView& bytes)
    : Handle(wrap_bytes(bytes, spec, 0, packed_bytes(spec, bytes.device))) {}

const WeightSpec& PackedWeight::spec() const { return backend().spec; }

Device PackedWeight::device() const { return bytes().device; }

int64_t PackedWeight::size_bytes() const { return bytes().shape[0]; }

const TensorView& PackedWeight::bytes() const { return backend().bytes; }

PackedBank::PackedBank(const BankSpec& spec, const TensorView& bytes)
    : Handle(wrap_bytes(bytes, spec.weight, spec.matrices, packed_bytes(spec, bytes.device))) {}

BankSpec PackedBank::spec() const { return {backend().spec, backend().matrices}; }

Device PackedBank::device() const { return bytes().device; }

int64_t PackedBank::size_bytes() const { return bytes().shape[0]; }

const TensorView& PackedBank::bytes() const { return backend().bytes; }

PackedWeight pack(const Stream& stream, const MatrixView& matrix, const PackOptions& options) {
  return pack(stream, std::vector{matrix}, options);
}

PackedWeight pack(const Stream& stream, const std::vector<MatrixView>& matrices,
                  const PackOptions& options) {
  require_not_capturing("pack", stream);
  return PackedWeight(pack_all(stream, {join(stream, matrices, options)}, 0));
}

PackedBank pack_bank(const Stream& stream, const std::vector<MatrixView>& matrices,
                     const PackOptions& options) {
  return pack_bank(stream, std::vector<std::vector<MatrixView>>{matrices}, options);
}

PackedBank pack_bank(const Stream& stream, const std::vector<std::vector<MatrixView>>& banks,
                     const PackOptions& options) {
  require_not_capturing("pack_bank", stream);
  const std::vector<Joined> weights = join_banks(stream, banks, options);
  return PackedBank(pack_all(stream, weights, std::ssize(weights)));
}

void repack(const Stream& stream, const PackedWeight& weight,
            const std::vector<MatrixView>& matrices) {
  repack_one(stream, weight.shared_backend().get(), 0, matrices);
}

void repack(const Stream& stream, const PackedBank& bank, int64_t index,
            const std::vector<MatrixView>& matrices) {
  repack_one(stream, bank.shared_backend().get(), index, matrices);
}

void unpack(const Stream& stream, const PackedWeight& weight,
            const std::vector<MatrixView>& matrices) {
  unpack_one(stream, weight.shared_backend().get(), 0, matrices);
}

void unpack(const Stream& stream, const PackedBank& bank, int64_t index,
            const std::vector<MatrixView>& matrices) {
  unpack_one(stream, bank.shared_backend().get(), index, matrices);
}

}  // namespace sluice

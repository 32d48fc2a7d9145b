#include "collectives/transport.hpp"
#include "core/sizes.hpp"
#include "formats/matrix_parts.hpp"
#include "runtime/operands.hpp"

namespace sluice {

struct detail::CommunicatorState {
  Device device;
  int rank;
  int ranks;
  std::shared_ptr<collectives::Transport> transport;
};

namespace {

using collectives::Collective;
using collectives::Pattern;

constexpr int kMaxRanks = 1 << 16;

void check_operand(const char* operand, const TensorView& view, Device device) {
  require(view.is_set(), operand, ": expected a tensor, got none");
  require(view.is_contiguous(), operand, ": expected a contiguous view, got ", view,
          " with strides ", view.strides);
  require(bit_width(view.dtype) % 8 == 0, operand, ": expected elements of whole bytes, got ", view,
          "; pass its pairs as u8");
  require_rows(operand, view.reshape({view.size()}), device, byte_size(view.dtype, 1));
}

void check(const detail::CommunicatorState& state, const Collective& collective) {
  const auto& [pattern, output, input, reduction] = collective;
  check_operand("input", input, state.device);
  check_operand("output", output, state.device);
  require_writable("output", output);
  if (collective.reduces()) {
    require(is_plain_dtype(input.dtype) || input.dtype == DType::I32 || input.dtype == DType::I64,
            "input: expected bf16, f16, f32, i32 or i64 to reduce, got ", input);
    require(reduction <= Reduction::Min, "reduction: expected a Reduction, got the value ",
            static_cast<int>(reduction));
  }
  const bool has_parts = pattern == Pattern::ReduceScatter || pattern == Pattern::AllToAll;
  require(!has_parts || input.size() % state.ranks == 0, "input: expected ", state.ranks,
          " equal parts, got ", input);
  int64_t size = input.size();
  if (pattern == Pattern::AllGather) size = checked_mul(size, state.ranks);
  if (pattern == Pattern::ReduceScatter) size /= state.ranks;
  require(output.dtype == input.dtype && output.size() == size, "output: expected ", size, " of ",
          input.dtype, ", got ", output);

  const TensorView& whole = pattern == Pattern::AllGather ? output : input;
  const TensorView& part = pattern == Pattern::AllGather ? input : output;
  const int64_t own = pattern == Pattern::AllReduce ? 0 : state.rank * part.size_bytes();
  if (pattern == Pattern::AllToAll || part.data != static_cast<std::byte*>(whole.data) + own) {
    require_disjoint("output", output, "input", input);
  }
}

void enqueue(const detail::CommunicatorState& state, const Stream& stream,
             const Collective& collective) {
  require_device("stream", stream.device(), state.device);
  check(state, collective);
  if (collective.input.size() > 0) state.transport->enqueue(stream, collective);
}

}  // namespace

CommunicatorId Communicator::create_id(const Context& context) {
  return context.device().is_host() ? collectives::create_host_id()
                                    : collectives::create_nccl_id(context);
}

Communicator Communicator::connect_blocking(const Context& context,
                                            const CommunicatorOptions& options) {
  require_range("ranks", options.ranks, 1, kMaxRanks);
  require_range("rank", options.rank, 0, options.ranks - 1);
  require(options.id != CommunicatorId{}, "id: expected one from create_id, got zeros");
  return Communicator(std::make_shared<detail::CommunicatorState>(detail::CommunicatorState{
      context.device(), options.rank, options.ranks,
      context.device().is_host() ? collectives::connect_threads(options)
                                 : collectives::connect_nccl(context, options)}));
}

int Communicator::rank() const { return backend().rank; }

int Communicator::ranks() const { return backend().ranks; }

void Communicator::all_reduce(const Stream& stream, const TensorView& output,
                              const TensorView& input, Reduction reduction) const {
  enqueue(backend(), stream, {Pattern::AllReduce, output, input, reduction});
}

void Communicator::all_gather(const Stream& stream, const TensorView& output,
                              const TensorView& input) const {
  enqueue(backend(), stream, {Pattern::AllGather, output, input});
}

void Communicator::reduce_scatter(const Stream& stream, const TensorView& output,
                                  const TensorView& input, Reduction reduction) const {
  enqueue(backend(), stream, {Pattern::ReduceScatter, output, input, reduction});
}

void Communicator::all_to_all(const Stream& stream, const TensorView& output,
                              const TensorView& input) const {
  enqueue(backend(), stream, {Pattern::AllToAll, output, input});
}

}  // namespace sluice

// More than one GPU: the communicator, and a rank's share of the weights.

#include <cstring>

#include "fields.hpp"
#include "gil.hpp"
#include "sluice/collectives/communicator.hpp"
#include "sluice/formats/shard.hpp"

namespace sluice::python {
namespace {

template <auto kMethod, class... Options>
void call_collective(const Communicator& self, const Stream& stream, const Tensor& output,
                     const Tensor& input, Options... options) {
  const TensorView to = view_of(output, "output", &stream);
  const TensorView from = view_of(input, "input", &stream);
  const WithoutGil unlocked;  // NCCL may wait for the other ranks to make their first connections.
  (self.*kMethod)(stream, to, from, options...);
}

void bind_communicator(nb::module_& module) {
  def_enum<Reduction>(module, "Reduction", {"Sum", "Max", "Min"});

  nb::class_<Communicator>(module, "Communicator",
                           "One rank's end of a group: NCCL's on CUDA, a thread's on the host.")
      .def_static(
          "create_id",
          [](const Context& context) {
            const CommunicatorId id = Communicator::create_id(context);
            return nb::bytes(id.data(), id.size());
          },
          "context"_a, "Names a new group. One rank creates it, and passes it to the others.")
      .def_static(
          "connect_blocking",
          [](const Context& context, const nb::bytes& id, int rank, int ranks) {
            CommunicatorOptions options{.rank = rank, .ranks = ranks};
            if (id.size() != options.id.size()) {
              refuse("id: expected ", options.id.size(), " bytes from create_id, got ", id.size());
            }
            std::memcpy(options.id.data(), id.data(), id.size());
            const WithoutGil unlocked;
            return Communicator::connect_blocking(context, options);
          },
          "context"_a, nb::kw_only(), "id"_a, "rank"_a = 0, "ranks"_a = 1,
          "Waits until every rank has called it.")
      .def("rank", &Communicator::rank)
      .def("ranks", &Communicator::ranks)
      .def("all_reduce", call_collective<&Communicator::all_reduce, Reduction>, "stream"_a,
           "output"_a, "input"_a, "reduction"_a = Reduction::Sum,
           "Every output is the reduction of all inputs.")
      .def("all_gather", call_collective<&Communicator::all_gather>, "stream"_a, "output"_a,
           "input"_a, "Part r of every output is rank r's input.")
      .def("reduce_scatter", call_collective<&Communicator::reduce_scatter, Reduction>, "stream"_a,
           "output"_a, "input"_a, "reduction"_a = Reduction::Sum,
           "Rank r's output is the reduction of part r of all inputs.")
      .def("all_to_all", call_collective<&Communicator::all_to_all>, "stream"_a, "output"_a,
           "input"_a, "Part s of rank r's output is part r of rank s's input.");
}

void bind_shards(nb::module_& module) {
  const Fields shard(required("rank", &Shard::rank), required("ranks", &Shard::ranks),
                     defaulted("multiple", &Shard::multiple));
  shard.def(
      module, "shard_range",
      +[](const Shard& shard, int64_t count) {
        const Range range = shard_range(count, shard);
        return std::pair(range.begin, range.end);
      },
      "The rank's run of `count` things, as (begin, end).", "count"_a);
  shard.def(
      module, "shard_rows",
      +[](const Shard& shard, const MatrixView& matrix) { return shard_rows(matrix, shard); },
      "The rank's output channels.", "matrix"_a);
  shard.def(
      module, "shard_columns",
      +[](const Shard& shard, const MatrixView& matrix) { return shard_columns(matrix, shard); },
      "The rank's input columns.", "matrix"_a);
  shard.def(
      module, "shard_experts",
      +[](const Shard& shard, const Checkpoint& checkpoint, std::string_view bank) {
        const WithoutGil unlocked;
        return shard_experts(checkpoint, bank, shard);
      },
      "The rank's experts of a bank.", "checkpoint"_a, "bank"_a);
}

}  // namespace

void bind_ranks(nb::module_& module) {
  bind_communicator(module);
  bind_shards(module);
}

}  // namespace sluice::python

#pragma once

#include <array>

#include "sluice/runtime/context.hpp"

namespace sluice {

/// Names a group of ranks. One of them creates it, and passes its bytes to the others by any means.
using CommunicatorId = std::array<uint8_t, 128>;

struct CommunicatorOptions {
  CommunicatorId id{};
  int rank = 0;
  int ranks = 1;
};

enum class Reduction : uint8_t { Sum, Max, Min };

/// One rank's end of a group. On CUDA it is NCCL's, with a GPU for each rank. On the host context
/// the ranks are threads of one process.
///
/// All ranks make the same calls in the same order, each from one thread at a time. A call checks
/// its operands and enqueues on any stream of the context, and can be captured. Operands are
/// contiguous and of one type, and only their sizes matter: part r is the r-th of `ranks` equal
/// runs.
class Communicator : public detail::Handle<const detail::CommunicatorState> {
 public:
  using Handle::Handle;

  /// For one group on contexts of this kind.
  static CommunicatorId create_id(const Context& context);

  /// Waits until every rank has called it.
  static Communicator connect_blocking(const Context& context, const CommunicatorOptions& options);

  [[nodiscard]] int rank() const;
  [[nodiscard]] int ranks() const;

  /// Every output is the reduction of all inputs. It may be the input.
  void all_reduce(const Stream& stream, const TensorView& output, const TensorView& input,
                  Reduction reduction = Reduction::Sum) const;
  /// Part r of every output is rank r's input. The input may be the output's own part.
  void all_gather(const Stream& stream, const TensorView& output, const TensorView& input) const;
  /// Rank r's output is the reduction of part r of all inputs. It may be that part of the input.
  void reduce_scatter(const Stream& stream, const TensorView& output, const TensorView& input,
                      Reduction reduction = Reduction::Sum) const;
  /// Part s of rank r's output is part r of rank s's input. The two do not overlap.
  void all_to_all(const Stream& stream, const TensorView& output, const TensorView& input) const;
};

}  // namespace sluice

#pragma once

// What a kind of device provides to a Communicator, which checks the arguments.

#include "sluice/collectives/communicator.hpp"

namespace sluice::collectives {

enum class Pattern : uint8_t { AllReduce, AllGather, ReduceScatter, AllToAll };

struct Collective {
  Pattern pattern;
  TensorView output;
  TensorView input;
  Reduction reduction = Reduction::Sum;

  [[nodiscard]] bool reduces() const {
    return pattern == Pattern::AllReduce || pattern == Pattern::ReduceScatter;
  }
};

/// Work and graphs hold it as they hold their operands.
class Transport : public Owner, public std::enable_shared_from_this<Transport> {
 public:
  virtual void enqueue(const Stream& stream, const Collective& collective) = 0;
};

CommunicatorId create_host_id();
std::shared_ptr<Transport> connect_threads(const CommunicatorOptions& options);

CommunicatorId create_nccl_id(const Context& context);
std::shared_ptr<Transport> connect_nccl(const Context& context, const CommunicatorOptions& options);

}  // namespace sluice::collectives

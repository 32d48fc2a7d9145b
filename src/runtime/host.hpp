#pragma once

#include <functional>

#include "runtime/backend.hpp"

namespace sluice::host {

detail::ContextBackend& context();

/// Runs `work` now or, while the host stream is capturing, records it. It should hold its operands
/// by value: that is what keeps them alive in a graph.
void enqueue(detail::StreamBackend& stream, std::function<void()> work);

/// The same for work that may meet faults, and is given the status's record for them.
void enqueue(detail::StreamBackend& stream, const Status& status,
             std::function<void(device::FaultRecord*)> work);

}  // namespace sluice::host

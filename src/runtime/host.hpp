#pragma once

#include <functional>

#include "runtime/backend.hpp"

namespace sluice::host {

detail::ContextBackend& context();

/// Runs `work` now or, while the host stream is capturing, records it. It should hold its operands
/// by value: that is what keeps them alive in a graph. `status` owns the record of its faults.
void enqueue(detail::StreamBackend& stream, std::function<void()> work,
             const std::shared_ptr<Owner>& status = {});

}  // namespace sluice::host

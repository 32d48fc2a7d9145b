#pragma once

#include "report.hpp"
#include "sluice/sluice.hpp"

namespace sluice::bench {

/// `move`: the accepted drafts of a whole model, in one launch and in one for each layer. It throws
/// if the last token that moves is wrong.
void run_move_suite(const Stream& stream, Report& report);

}  // namespace sluice::bench

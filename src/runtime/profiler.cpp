#include "sluice/runtime/profiler.hpp"

#include <nvtx3/nvToolsExt.h>

namespace sluice {

ProfilerRange::ProfilerRange(const char* name) { nvtxRangePushA(name); }

ProfilerRange::~ProfilerRange() { nvtxRangePop(); }

}  // namespace sluice

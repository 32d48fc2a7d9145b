#pragma once

#include <string>

namespace sluice {

/// An NVTX range: names this thread's work on a profiler's timeline for as long as it lives.
class ProfilerRange {
 public:
  explicit ProfilerRange(const char* name);
  explicit ProfilerRange(const std::string& name) : ProfilerRange(name.c_str()) {}
  ~ProfilerRange();
  ProfilerRange(const ProfilerRange&) = delete;
  ProfilerRange& operator=(const ProfilerRange&) = delete;
};

}  // namespace sluice

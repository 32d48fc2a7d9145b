#include "devices.hpp"

#include <CLI/CLI.hpp>
#include <charconv>
#include <iostream>

#include "commands.hpp"
#include "inspect.hpp"
#include "sluice/sluice.hpp"

namespace sluice::cli {
namespace {

/// What `describe` returns, or why it cannot.
template <class Describe>
std::string or_cause(Describe describe) {
  try {
    return describe();
  } catch (const Error& error) {
    return std::string("none: ") + error.what();
  }
}

void run_info() {
  std::cout << "Sluice   " << SLUICE_VERSION << '\n'
            << "Driver   " << or_cause([] { return "CUDA " + driver_version(); }) << '\n'
            << "NVRTC    " << or_cause(Compiler::version) << '\n'
            << "Cache    " << Compiler::shared().cache_directory().string() << '\n'
            << "host     fp64 references\n";
  for (int ordinal = 0; ordinal < device_count(); ++ordinal) {
    const DeviceProperties device = device_properties(ordinal);
    std::cout << Device::cuda(ordinal) << "   " << device.name << ", " << device.architecture()
              << ", " << device.multiprocessors << " multiprocessors, "
              << format_bytes(device.memory_bytes) << ", " << format_bytes(device.l2_bytes)
              << " of L2\n";
  }
}

}  // namespace

Context open_context(const std::string& device) {
  if (device == "host") return Context::host();
  if (device == "cuda") return Context::cuda(0);
  if (constexpr std::string_view kPrefix = "cuda:"; device.starts_with(kPrefix)) {
    int ordinal = 0;
    const char* end = device.data() + device.size();
    const auto [last, error] = std::from_chars(device.data() + kPrefix.size(), end, ordinal);
    if (error == std::errc() && last == end && ordinal >= 0) return Context::cuda(ordinal);
  }
  throw Error(ErrorCode::InvalidArgument, "--device: expected host or cuda:N, got " + device);
}

void add_info_command(CLI::App& app) {
  app.add_subcommand("info", "Show the devices, the driver, the compiler and its cache")
      ->callback(run_info);
}

}  // namespace sluice::cli

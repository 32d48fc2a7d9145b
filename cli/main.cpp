#include <CLI/CLI.hpp>
#include <algorithm>
#include <iostream>
#include <string>

#include "commands.hpp"

namespace {

int report_failure(std::string message) {
  std::replace(message.begin(), message.end(), '\n', ' ');
  std::cerr << "sluice: " << message << '\n';
  return 1;
}

}  // namespace

int main(int argc, char** argv) try {
  CLI::App app("Inspect, quantise, check and time the weights of language models.", "sluice");
  app.set_version_flag("--version", SLUICE_VERSION);
  app.require_subcommand(0, 1);  // To require one would hide the name of a mistyped one.
  sluice::cli::add_info_command(app);
  sluice::cli::add_checkpoint_commands(app);
  sluice::cli::add_check_command(app);
  sluice::cli::add_precompile_command(app);
  sluice::cli::add_bench_command(app);
  try {
    app.parse(argc, argv);
    if (app.get_subcommands().empty()) throw CLI::RequiredError::Subcommand(1);
  } catch (const CLI::Success& help) {
    return app.exit(help);
  } catch (const CLI::ParseError& error) {
    return report_failure(std::string(error.what()) + " (see --help)");
  }
  return 0;
} catch (const std::exception& error) {
  return report_failure(error.what());
}

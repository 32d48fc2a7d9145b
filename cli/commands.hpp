#pragma once

namespace CLI {
class App;
}

namespace sluice::cli {

constexpr const char* kCheckpointHelp = "A model folder, sharded or not, or a .safetensors file";

/// Each adds its subcommands, which report failure by throwing.
void add_info_command(CLI::App& app);
void add_checkpoint_commands(CLI::App& app);
void add_check_command(CLI::App& app);
void add_precompile_command(CLI::App& app);
void add_bench_command(CLI::App& app);

}  // namespace sluice::cli

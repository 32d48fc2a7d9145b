#pragma once

namespace CLI {
class App;
}

namespace sluice::cli {

/// Each adds its subcommands, which report failure by throwing.
void add_checkpoint_commands(CLI::App& app);

}  // namespace sluice::cli

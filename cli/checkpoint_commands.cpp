#include "commands.hpp"

void sluice::cli::add_checkpoint_commands(CLI::App&) {}

#include <CLI/CLI.hpp>
#include <iostream>
#include <set>

#include "commands.hpp"
#include "examples/decoder/decoder.hpp"
#include "inspect.hpp"
#include "progress.hpp"

namespace sluice::cli {
namespace {

struct PrecompileArguments {
  std::string checkpoint;
  std::string gpu;
  int sms = 0;
  bool by_matrix = false;
  decoder::Limits limits{.batch = 1, .context = 4096};
};

/// All that chooses kernels: the architecture, the SMs and their shared memory.
const std::map<std::string, DeviceProperties>& known_gpus() {
  const auto hopper = [](int sms) { return DeviceProperties{"", 90, sms, 227 << 10, 228 << 10}; };
  static const std::map<std::string, DeviceProperties> gpus{
      {"h100", hopper(132)},
      {"h100-pcie", hopper(114)},
      {"h200", hopper(132)},
      {"gh200", hopper(132)},
      {"h20", hopper(78)},
      {"a100", {"", 80, 108, 163 << 10, 164 << 10}},
      {"l40s", {"", 89, 142, 99 << 10, 100 << 10}},
      {"rtx5090", {"", 120, 170, 99 << 10, 100 << 10}}};
  return gpus;
}

/// The host context makes the same plans as a GPU would, and compiles nothing.
void precompile_decoder(const Checkpoint& checkpoint, const decoder::Limits& limits,
                        const DeviceProperties& gpu) {
  const Stream stream = Context::host().create_stream();
  decoder::Config config = decoder::parse_config(checkpoint.config_text());
  decoder::Weights weights = decoder::load_distinct_layers(stream, checkpoint, config);
  decoder::Decoder(stream, config, std::move(weights), limits).precompile(gpu);
}

void precompile_matrices(const Checkpoint& checkpoint, int64_t max_rows,
                         const DeviceProperties& gpu) {
  const Stream stream = Context::host().create_stream();
  std::set<std::tuple<WeightFormat, int64_t, int64_t, int64_t, bool>> seen;
  for (const std::string& layer : checkpoint.matrix_names()) {
    const MatrixView matrix = checkpoint.matrix(layer);
    if (matrix.codes.size() > 0 && seen.emplace(matrix.format, matrix.n(), matrix.k(),
                                                matrix.group_size, matrix.group_index.is_set())
                                       .second) {
      LinearPlan::precompile({pack(stream, matrix).spec(), max_rows}, gpu);
    }
  }
}

void run_precompile(const PrecompileArguments& arguments) {
  DeviceProperties gpu = known_gpus().at(arguments.gpu);
  if (arguments.sms > 0) gpu.multiprocessors = arguments.sms;
  const Checkpoint checkpoint = Checkpoint::open(arguments.checkpoint);
  const decoder::Limits& limits = arguments.limits;
  ProgressBar bar("Compiling");
  bar.show_label();
  if (arguments.by_matrix) {
    precompile_matrices(checkpoint, std::max(limits.batch, limits.chunk), gpu);
  } else {
    precompile_decoder(checkpoint, limits, gpu);
  }
  bar.clear();
  const Compiler compiler = Compiler::shared();
  const CacheStatistics statistics = compiler.statistics();
  if (statistics.size_bytes == 0) {
    throw Error(ErrorCode::Io,
                "cache: nothing could be stored in " + compiler.cache_directory().string());
  }
  std::cout << "Compiled " << statistics.misses << " kernels for " << gpu.architecture()
            << (statistics.misses == 0 ? ", since all were cached. " : ". ")
            << compiler.cache_directory().string() << " holds "
            << format_bytes(statistics.size_bytes) << ".\n";
}

}  // namespace

void add_precompile_command(CLI::App& app) {
  const auto arguments = std::make_shared<PrecompileArguments>();
  CLI::App* command = app.add_subcommand(
      "precompile", "Fill the kernel cache for a model and a GPU, which need not be here");
  command->callback([arguments] { run_precompile(*arguments); });
  command->add_option("MODEL", arguments->checkpoint, kCheckpointHelp)->required();
  command->add_option("--gpu", arguments->gpu)
      ->required()
      ->transform(CLI::IsMember(known_gpus(), CLI::ignore_case));
  command->add_option("--sms", arguments->sms, "For a variant with another number of SMs")
      ->check(CLI::Range(1, 4096));
  command->add_flag(
      "--by-matrix", arguments->by_matrix,
      "A LinearPlan for each matrix of any model, in place of the example decoder's plans");
  const auto add_limit = [&](const char* name, int64_t& limit, const char* help) {
    command->add_option(name, limit, help)
        ->capture_default_str()
        ->check(CLI::Range(1, 1 << 20).description(""));
  };
  add_limit("--batch", arguments->limits.batch, "The most sequences");
  add_limit("--context", arguments->limits.context, "The most tokens of one sequence");
  add_limit("--chunk", arguments->limits.chunk, "The most tokens that are prefilled at once");
}

}  // namespace sluice::cli

#include <CLI/CLI.hpp>
#include <atomic>
#include <csignal>
#include <iomanip>
#include <iostream>
#include <map>
#include <set>

#include "commands.hpp"
#include "inspect.hpp"
#include "progress.hpp"
#include "sluice/core/error.hpp"
#include "sluice/formats/convert.hpp"

namespace sluice::cli {
namespace {

struct Arguments {
  std::string checkpoint;
  std::string out_dir;
  std::string format;
  std::string dtype = "bf16";
  std::vector<std::string> ignore;
  bool json = false;
};

std::atomic<bool> interrupted = false;

/// Draws a bar, and turns a request to stop into an error, so that the output is removed.
ProgressCallback watch_progress(const std::string& label) {
  for (const int signal : {SIGINT, SIGTERM, SIGHUP}) {
    const auto previous = std::signal(signal, [](int) { interrupted = true; });
    if (signal == SIGHUP && previous == SIG_IGN) std::signal(signal, SIG_IGN);  // Under nohup.
  }
  std::signal(SIGXFSZ, SIG_IGN);  // A limit on file size then fails the write, as a full disk does.
  return [bar = std::make_shared<ProgressBar>(label)](int64_t done, int64_t total) {
    if (interrupted) throw Error(ErrorCode::Io, "interrupted; nothing was written");
    bar->update(done, total);
  };
}

void print_kept(const std::vector<KeptLayer>& kept) {
  constexpr size_t kMostNames = 4;
  std::map<std::string, std::set<std::string>> by_reason;
  for (const KeptLayer& layer : kept) {
    by_reason[layer.reason].insert(layer.reason == "ignored" ? layer.name
                                                             : name_pattern(layer.name));
  }
  for (const auto& [reason, names] : by_reason) {
    std::cout << "Kept (" << reason << "):";
    auto name = names.begin();
    for (size_t i = 0; i < kMostNames && name != names.end(); ++i) std::cout << ' ' << *name++;
    if (name != names.end()) std::cout << " and " << names.size() - kMostNames << " more";
    std::cout << '\n';
  }
}

void print_loaders(const ConversionReport& report) {
  std::cout << "Scheme: " << report.scheme << "\nLoads in: Sluice";
  if (!report.transformers_obstacle.empty()) {
    std::cout << "\ntransformers cannot load it: " << report.transformers_obstacle
              << ". Give it the folder from `sluice dequantize`.\n";
  } else if (report.scheme == "mxfp4") {
    std::cout << ", transformers\n";
  } else {
    std::cout << ", transformers (with the "
              << (report.scheme == "compressed-tensors" ? report.scheme : "accelerate")
              << " package)\n";
  }
}

void print_result(std::string_view verb, const ConversionReport& report, std::string_view type,
                  const Arguments& arguments) {
  std::cout << verb << ' ' << counted(report.converted.size(), "layer") << " to " << type
            << " and wrote " << format_bytes(report.size_bytes) << " to " << arguments.out_dir
            << '\n';
}

void run_inspect(const Arguments& arguments) {
  const Checkpoint checkpoint = Checkpoint::open(arguments.checkpoint);
  (arguments.json ? print_json : print_summary)(checkpoint, std::cout);
  if (!std::cout.flush()) throw Error(ErrorCode::Io, "cannot write to standard output");
}

void run_quantize(const Arguments& arguments) {
  const Checkpoint source = Checkpoint::open(arguments.checkpoint);
  const ConversionReport report =
      quantize_checkpoint(source, arguments.out_dir,
                          {.format = parse_weight_format(arguments.format),
                           .ignore = arguments.ignore,
                           .progress = watch_progress("Quantising")});
  print_result("Quantised", report, arguments.format, arguments);
  std::cout << "They hold " << std::fixed << std::setprecision(1) << 100 * report.quantized_share
            << "% of the parameters"
            << (report.quantized_share < 0.5 ? ": most of the model is NOT quantised" : "") << '\n';
  print_kept(report.kept);
  print_loaders(report);
}

void run_dequantize(const Arguments& arguments) {
  const Checkpoint source = Checkpoint::open(arguments.checkpoint);
  const std::map<std::string, DType> dtypes = {
      {"bf16", DType::BF16}, {"f16", DType::F16}, {"f32", DType::F32}};
  const ConversionReport report = dequantize_checkpoint(
      source, arguments.out_dir,
      {.dtype = dtypes.at(arguments.dtype), .progress = watch_progress("Dequantising")});
  print_result("Dequantised", report, arguments.dtype, arguments);
}

}  // namespace

void add_checkpoint_commands(CLI::App& app) {
  const auto arguments = std::make_shared<Arguments>();
  const auto add_command = [&](const char* name, const char* summary, auto run) {
    CLI::App* command = app.add_subcommand(name, summary);
    command->add_option("CHECKPOINT", arguments->checkpoint, kCheckpointHelp)->required();
    return command->callback([arguments, run] { run(*arguments); });
  };
  const auto add_out_dir = [&](CLI::App* command) {
    command->add_option("OUT_DIR", arguments->out_dir, "A new or empty folder")->required();
  };

  add_command("inspect", "List a checkpoint's scheme, layers and tensors", run_inspect)
      ->add_flag("--json", arguments->json, "Print every layer and tensor as JSON");

  CLI::App* quantize =
      add_command("quantize", "Write a model with its linear layers in 4 or 8 bits", run_quantize);
  add_out_dir(quantize);
  quantize->add_option("--format", arguments->format, "The format of the quantised weights")
      ->required()
      ->transform(CLI::IsMember({"nvfp4", "mxfp4", "mxfp8", "fp8-block", "fp8"}, CLI::ignore_case));
  quantize
      ->add_option("--ignore", arguments->ignore,
                   "Leave matching layers as they are, such as '*.down_proj'; may be repeated")
      ->type_name("PATTERN")
      ->allow_extra_args(false);
  quantize->footer(
      "The result is a model folder with the config and tokenizer files, in compressed-tensors'\n"
      "convention unless the model needs another. The command says which, and what loads it.\n"
      "Embeddings, output heads, routers, norms, vision and audio towers, and layers whose K\n"
      "is no multiple of the block (16 for nvfp4, 32 for mxfp4 and mxfp8) stay as they are.");

  CLI::App* dequantize =
      add_command("dequantize", "Write a quantised model with plain weights", run_dequantize);
  add_out_dir(dequantize);
  dequantize->add_option("--dtype", arguments->dtype, "The type of the dequantised weights")
      ->capture_default_str()
      ->transform(CLI::IsMember({"bf16", "f16", "f32"}, CLI::ignore_case));
  dequantize->footer(
      "Each quantised layer becomes NAME.weight in OUT_DIR/model.safetensors, and experts that\n"
      "were stacked are stacked again. Other tensors are copied as they are.");
}

}  // namespace sluice::cli

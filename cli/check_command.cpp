#include <CLI/CLI.hpp>
#include <chrono>
#include <iostream>
#include <map>
#include <sstream>

#include "bench/data.hpp"
#include "bench/timing.hpp"
#include "commands.hpp"
#include "devices.hpp"
#include "inspect.hpp"
#include "progress.hpp"
#include "row_printer.hpp"

namespace sluice::cli {
namespace {

struct CheckArguments {
  std::string checkpoint;
  std::string device;
};

struct Layer {
  std::string name;
  bool is_bank;  ///< Its first expert stands for it.
};

/// One layer, or stacked bank, of each name pattern, format and shape.
std::vector<Layer> distinct_layers(const Checkpoint& checkpoint) {
  std::map<std::tuple<std::string, WeightFormat, int64_t, int64_t>, Layer> kinds;
  for (const std::string& layer : checkpoint.matrix_names()) {
    const MatrixView matrix = checkpoint.matrix(layer);
    if (matrix.codes.size() == 0) continue;
    kinds.try_emplace({name_pattern(layer), matrix.format, matrix.n(), matrix.k()},
                      Layer{layer, false});
  }
  for (const std::string& bank : checkpoint.bank_names()) {
    const BankInfo& info = checkpoint.bank_info(bank);
    if (info.stacked_tensors.empty()) continue;
    kinds.try_emplace({name_pattern(bank), info.format, info.n, info.k}, Layer{bank, true});
  }
  std::vector<Layer> layers;
  layers.reserve(kinds.size());
  for (const auto& [kind, layer] : kinds) layers.push_back(layer);
  return layers;
}

struct Measurement {
  LinearError error;
  double us = 0;
  bool has_nan = false;
};

/// Checks every channel of the last rows.
Measurement measure(const Stream& stream, const LinearPlan& plan, const MatrixView& matrix,
                    const std::vector<PackedWeight>& weights, int64_t rows) {
  LinearOperands operands = bench::random_operands(stream, weights[0], rows);
  const auto execute = [&](int copy) {
    operands.weight = weights[copy];
    plan.execute(stream, operands);
  };
  Measurement result;
  if (stream.device().is_host()) {
    const auto start = std::chrono::steady_clock::now();
    execute(0);
    result.us = (std::chrono::steady_clock::now() - start) / std::chrono::duration<double>(1e-6);
  } else {
    result.us = bench::time_us(stream, std::ssize(weights), execute);
  }
  const auto last_rows = [&](const TensorView& view) {
    return bench::to_host(stream, view.slice(0, std::max<int64_t>(rows - 4, 0), rows));
  };
  const TensorView checked = last_rows(operands.output);
  result.error =
      check_linear({.input = last_rows(operands.input), .weights = {matrix}, .output = checked});
  std::vector<double> values(checked.size());
  decode(checked.dtype, checked.data, values);
  result.has_nan =
      std::any_of(values.begin(), values.end(), [](double x) { return std::isnan(x); });
  return result;
}

std::string scientific(double value) {
  std::ostringstream text;
  text << std::scientific << std::setprecision(1) << value;
  return text.str();
}

void run_check(const CheckArguments& arguments) {
  const Checkpoint checkpoint = Checkpoint::open(arguments.checkpoint);
  const Context context = open_context(!arguments.device.empty() ? arguments.device
                                       : device_count() > 0      ? "cuda"
                                                                 : "host");
  const Stream stream = context.create_stream();
  const std::vector<Layer> layers = distinct_layers(checkpoint);
  if (layers.empty()) {
    throw Error(ErrorCode::InvalidFile, arguments.checkpoint + ": it has no matrix to check");
  }
  const auto row_counts = context.device().is_host() ? std::vector<int64_t>{1, 4}
                                                     : std::vector<int64_t>{1, 16, 64, 1024};
  size_t longest = 0;
  for (const Layer& layer : layers) longest = std::max(longest, layer.name.size());
  RowPrinter printer("On " + context.properties().name + ", against fp64", {{"layer", longest}});
  ProgressBar bar("Checking");
  std::string fault;
  for (size_t index = 0; index < layers.size(); ++index) {
    const auto& [layer, is_bank] = layers[index];
    const MatrixView matrix = is_bank ? checkpoint.expert(layer, 0) : checkpoint.matrix(layer);
    const std::vector<PackedWeight> weights = bench::rotated_weights(stream, matrix, {});
    const LinearPlan plan(stream, {.weight = weights[0].spec(), .max_rows = row_counts.back()});
    for (const int64_t rows : row_counts) {
      const auto [error, us, has_nan] = measure(stream, plan, matrix, weights, rows);
      bar.clear();
      printer.print({{"layer", layer},
                     {"format", name(matrix.format)},
                     {"n", matrix.n()},
                     {"k", matrix.k()},
                     {"m", rows},
                     {"error", scientific(error.relative_norm)},
                     {"of_bound", error.worst_share_of_bound},
                     {"us", us},
                     {"kernel", plan.describe(rows)}});
      if (has_nan) fault = layer + ": its weights or scales give NaN";
      if (!error.is_within_bound()) fault = layer + ": an output is outside its error bound";
    }
    bar.update(static_cast<int64_t>(index + 1), std::ssize(layers));
  }
  bar.clear();
  if (!fault.empty()) throw std::runtime_error(fault);
  std::cout << '\n' << counted(layers.size(), "distinct layer") << " within the bound\n";
}

}  // namespace

void add_check_command(CLI::App& app) {
  const auto arguments = std::make_shared<CheckArguments>();
  CLI::App* check = app.add_subcommand("check", "Run each distinct layer: its error and speed");
  check->add_option("CHECKPOINT", arguments->checkpoint, kCheckpointHelp)->required();
  check->add_option("--device", arguments->device, "By default cuda:0 if there is one, else host")
      ->type_name("host|cuda:N");
  check->footer(
      "Inputs are random bf16, or of a plain layer's type.\n"
      "error is the norm of the errors over the norm of the fp64 output.\n"
      "of_bound is the worst element's error over its bound: above 1 the command fails.");
  check->callback([arguments] { run_check(*arguments); });
}

}  // namespace sluice::cli

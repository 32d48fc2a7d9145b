#include <CLI/CLI.hpp>
#include <iostream>

#include "bench/attention.hpp"
#include "bench/cache_move.hpp"
#include "bench/cliffs.hpp"
#include "bench/fit.hpp"
#include "bench/latent.hpp"
#include "bench/linear.hpp"
#include "bench/lora.hpp"
#include "bench/moe.hpp"
#include "bench/options.hpp"
#include "bench/quantize.hpp"
#include "bench/random_model.hpp"
#include "bench/recurrent.hpp"
#include "bench/runtime.hpp"
#include "bench/sample.hpp"
#include "bench/start.hpp"
#include "bench/step.hpp"
#include "bench/tune.hpp"
#include "commands.hpp"
#include "devices.hpp"
#include "progress.hpp"
#include "results_file.hpp"
#include "row_printer.hpp"

namespace sluice::cli {
namespace {

constexpr const char* kInvariantHelp = "Also time each case with batch invariance";

struct BenchArguments {
  std::string device = "cuda:0";
  std::string json;
  std::vector<int64_t> shape;
  std::string activation;
  std::string sweep;
  bench::LinearCases linear;
  bench::LinearCases swept = bench::sweep_cases();
  bench::MoeCases moe;
  bench::AttentionCases attention;
  bench::StepCases step;
};

bench::LinearCases linear_cases(const BenchArguments& arguments, bench::LinearCases cases) {
  if (!arguments.shape.empty()) cases.shapes = {{arguments.shape[0], arguments.shape[1]}};
  if (!arguments.activation.empty())
    cases.activation = arguments.activation == "f16" ? DType::F16 : DType::BF16;
  return cases;
}

/// Returns the complaint, if any. CLI::Range's would not explain what is wrong with 4096x4096.
std::string check_extent(std::string& text) {
  return CLI::Range(int64_t{1}, int64_t{1} << 30)(text).empty()
             ? ""
             : "expected whole numbers from 1 to 2^30, with commas between them, got " + text;
}

/// Adds --format, which replaces `formats`.
template <class Format>
void add_format_option(CLI::App* command, std::vector<Format>& formats, const char* help) {
  constexpr bool kHasW4A8 = std::is_same_v<Format, bench::TimedFormat>;
  const auto replace = [&formats](const std::vector<std::string>& names) {
    formats.resize(names.size());
    if constexpr (kHasW4A8) {
      std::ranges::transform(names, formats.begin(), bench::TimedFormat::parse);
    } else {
      std::ranges::transform(names, formats.begin(), parse_weight_format);
    }
  };
  std::vector<std::string> names{"nvfp4", "mxfp4", "int4", "mxfp8", "fp8-block",
                                 "fp8",   "bf16",  "f16",  "f32"};
  if (kHasW4A8) names.insert(names.end(), {"nvfp4-a8", "mxfp4-a8", "int4-a8"});
  command->add_option_function<std::vector<std::string>>("--format", replace, help)
      ->delimiter(',')
      ->transform(CLI::IsMember(names, CLI::ignore_case));
}

void add_moe_options(CLI::App* command, bench::MoeCases& cases, const CLI::Validator& extent) {
  add_format_option(command, cases.formats,
                    "Weight formats; by default nvfp4, mxfp4, fp8-block, bf16 and mxfp4-a8");
  const auto replace = [&cases](const std::vector<int64_t>& sizes) {
    cases.shapes = {{sizes[0], sizes[1], sizes[2], sizes[3]}};
  };
  command
      ->add_option_function<std::vector<int64_t>>("--shape", replace, "One layer; by default three")
      ->type_name("EXPERTS,HIDDEN,INNER,TOP_K")
      ->delimiter(',')
      ->expected(4)
      ->check(extent);
  command->add_option("--tokens", cases.tokens, "Token counts; by default five up to 4096")
      ->type_name("M,...")
      ->delimiter(',')
      ->check(extent);
  command->add_flag("--invariant", cases.invariant, kInvariantHelp);
}

void add_attention_options(CLI::App* command, bench::AttentionCases& cases,
                           const CLI::Validator& extent) {
  command->add_option("--suite", cases.suite, "By default all")
      ->check(CLI::IsMember({"decode", "prefill", "verify", "invariant", "pages"}));
  command->add_option("--heads", cases.heads, "One shape of heads; by default three")
      ->type_name("QUERY,KV,DIM[,VALUE_DIM]")
      ->delimiter(',')
      ->expected(3, 4)
      ->check(extent);
  command->add_option("--batch", cases.batch, "One batch; by default a range")
      ->type_name("SEQUENCES,KEYS")
      ->delimiter(',')
      ->expected(2)
      ->check(CLI::Range(1, 1 << 20).description(""));
  command->add_flag("--fp8", cases.format.fp8_cache, "Keep keys and values in e4m3");
  command->add_flag("--fp8-queries", cases.format.fp8_queries, "And the queries too");
  command->add_flag("--soft-cap", cases.format.soft_cap, "Cap the logits at 50");
  command->add_flag("--portable", cases.portable, "Use the kernels for other GPUs");
}

void add_step_options(CLI::App* command, bench::StepCases& cases) {
  std::vector<std::string> models;
  for (const bench::ModelShape& shape : bench::model_shapes()) models.emplace_back(shape.name);
  command->add_option("--model", cases.model, "By default all")->check(CLI::IsMember(models));
  add_format_option(command, cases.formats, "Weight formats; by default those with a target");
  command->add_option("--batch", cases.batches, "Batch sizes; by default 1 and 32")
      ->type_name("M,...")
      ->delimiter(',')
      ->check(CLI::Range(1, 1024).description(""));
  command->add_option("--context", cases.context, "Tokens in each sequence")
      ->capture_default_str()
      ->check(CLI::Range(16, 1 << 20).description(""));
  command->add_flag("--invariant", cases.invariant, kInvariantHelp);
  command->add_flag("--timeline", cases.timeline,
                    "Also list the kernels' starts and ends, for bench/timeline.py");
}

void print_fit(const bench::TilingSweep& sweep) {
  RowPrinter printer("The GEMM cost model", {{"name", 25}});
  for (const bench::Row& row : bench::fit_report(sweep)) printer.print(row);
}

void run_bench(const CLI::App& command, const BenchArguments& arguments) {
  if (command.got_subcommand("fit")) {
    print_fit(bench::read_sweep(arguments.sweep));
    return;
  }
  ResultsFile file(arguments.json);
  const Context context = open_context(arguments.device);
  if (context.device().is_host()) {
    throw Error(ErrorCode::Unsupported, "--device: expected a GPU to time, got host");
  }
  const Stream stream = context.create_stream();
  Compiler::set_shared(Compiler({.background = false}));  // Compiling would disturb the timing.

  ProgressBar bar("Timing");
  RowPrinter printer(context.properties().name + ", times in microseconds");
  bench::Report report(context.properties().name,
                       [&](const bench::Row& row, int64_t done, int64_t expected) {
                         bar.clear();
                         printer.print(row);
                         bar.update(done, expected);
                         file.update(report.json());
                       });
  const auto is_chosen = [&](const char* suite) {
    return command.get_subcommands().empty() || command.got_subcommand(suite);
  };
  if (is_chosen("linear"))
    bench::run_linear_suite(stream, linear_cases(arguments, arguments.linear), report);
  if (is_chosen("moe")) bench::run_moe_suite(stream, arguments.moe, report);
  if (is_chosen("attention")) bench::run_attention_suites(stream, arguments.attention, report);
  if (is_chosen("prefix")) bench::run_prefix_suite(stream, report);
  if (is_chosen("mla")) bench::run_mla_suite(stream, report);
  if (is_chosen("absorb")) bench::run_absorb_suite(stream, report);
  if (is_chosen("sparse")) bench::run_sparse_attention_cases(stream, report);
  if (is_chosen("sparse")) bench::run_indexer_cases(stream, report);
  if (is_chosen("recurrent")) bench::run_recurrent_suite(stream, report);
  if (is_chosen("sample")) bench::run_sample_suite(stream, report);
  if (is_chosen("move")) bench::run_move_suite(stream, report);
  if (is_chosen("options")) bench::run_options_suite(stream, report);
  if (is_chosen("lora")) bench::run_lora_suite(stream, report);
  if (is_chosen("step")) bench::run_step_suite(stream, arguments.step, report);
  if (is_chosen("model-prefill")) bench::run_model_prefill_suite(stream, report);
  if (is_chosen("quantize")) bench::run_quantize_suite(stream, report);
  if (is_chosen("cliffs")) bench::run_cliffs_suite(stream, report);
  if (is_chosen("runtime")) bench::run_runtime_suite(stream, report);
  if (command.got_subcommand("start")) bench::run_start_suite(stream, report);
  if (command.got_subcommand("sweep"))
    bench::sweep_for_cliffs(stream, linear_cases(arguments, arguments.swept), report);
  if (command.got_subcommand("tune"))
    bench::sweep_tilings(stream, linear_cases(arguments, arguments.linear), report);

  file.save(report.json());
  if (command.got_subcommand("tune")) {
    std::cout << '\n';
    print_fit(bench::parse_sweep(report.json()));
  }
}

}  // namespace

void add_bench_command(CLI::App& app) {
  const auto arguments = std::make_shared<BenchArguments>();
  CLI::App* bench = app.add_subcommand("bench", "Time one suite, or all, beside floors and peers");
  bench->callback([bench, arguments] { run_bench(*bench, *arguments); });
  const auto add_common_options = [&](CLI::App* command) {
    command->add_option("--json", arguments->json, "Also write the rows there")->type_name("FILE");
    command->add_option("--device", arguments->device, "The GPU to time")->capture_default_str();
    return command;
  };
  add_common_options(bench);

  add_common_options(bench->add_subcommand("quantize", "Time QuantizePlan and DequantizePlan"));
  const CLI::Validator extent(check_extent, "");
  const auto add_shape_option = [&](CLI::App* command, const char* help) {
    command->add_option("--shape", arguments->shape, help)
        ->type_name("N,K")
        ->delimiter(',')
        ->expected(2)
        ->check(extent);
  };
  for (const auto& [name, help] : {std::pair{"linear", "Time LinearPlan"},
                                   {"tune", "Time every GEMM tiling, and refit the cost model"}}) {
    CLI::App* linear = add_common_options(bench->add_subcommand(name, help));
    add_format_option(linear, arguments->linear.formats,
                      "Weight formats; by default all but f16 and f32");
    add_shape_option(linear, "One weight shape; by default seven");
    linear->add_option("--rows", arguments->linear.rows, "Row counts; by default ten up to 4096")
        ->type_name("M,...")
        ->delimiter(',')
        ->check(extent);
    linear
        ->add_option("--activation", arguments->activation,
                     "The type of inputs and outputs; by default bf16, with e4m3 inputs for fp8, "
                     "fp8-block and the formats that end in -a8")
        ->transform(CLI::IsMember({"bf16", "f16"}, CLI::ignore_case));
    linear->add_flag("--portable", arguments->linear.portable, "Use the kernels for other GPUs");
  }
  bench->get_subcommand("linear")->add_flag("--invariant", arguments->linear.invariant,
                                            kInvariantHelp);
  add_common_options(bench->add_subcommand("cliffs", "Time calls off the other suites' grids"));
  CLI::App* sweep = add_common_options(
      bench->add_subcommand("sweep", "List GEMMs that cost over 1.25 times a larger one"));
  add_format_option(sweep, arguments->swept.formats,
                    "Weight formats; by default nvfp4, fp8-block and bf16");
  add_shape_option(sweep, "One weight shape; by default four");
  sweep->add_option("--rows", arguments->swept.rows[0], "Every row count up to this one")
      ->capture_default_str()
      ->check(extent);
  bench->add_subcommand("fit", "Refit the cost model to an earlier `tune`, with no GPU")
      ->add_option("FILE", arguments->sweep, "The JSON that `tune` wrote")
      ->required();
  add_moe_options(add_common_options(bench->add_subcommand("moe", "Time MoePlan")), arguments->moe,
                  extent);
  add_attention_options(
      add_common_options(bench->add_subcommand("attention", "Time AttentionPlan")),
      arguments->attention, extent);
  add_common_options(bench->add_subcommand("prefix", "Time a shared prefix, with its merge"));
  add_common_options(bench->add_subcommand("mla", "Time LatentAttentionPlan"));
  add_common_options(bench->add_subcommand("absorb", "Time HeadLinearPlan"));
  add_common_options(bench->add_subcommand("sparse", "Time the indexer, top-k and sparse MLA"));
  add_common_options(bench->add_subcommand("recurrent", "Time RecurrentPlan"));
  add_common_options(bench->add_subcommand("sample", "Time sampling and rejection sampling"));
  add_common_options(bench->add_subcommand("move", "Time CacheMovePlan"));
  add_common_options(bench->add_subcommand("options", "Time plans with and without each fusion"));
  add_common_options(bench->add_subcommand("lora", "Time a whole layer with adapters"));
  add_step_options(add_common_options(bench->add_subcommand("step", "Time a whole decode step")),
                   arguments->step);
  add_common_options(bench->add_subcommand("model-prefill", "Time a prompt, to its first token"));

  add_common_options(bench->add_subcommand("start", "Time a start with an empty kernel cache"));
  add_common_options(
      bench->add_subcommand("runtime", "Time the host's side of calls, and loading"));
}

}  // namespace sluice::cli

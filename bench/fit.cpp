#include "fit.hpp"

#include <algorithm>
#include <cmath>
#include <fstream>
#include <iomanip>
#include <map>

#include "core/fail.hpp"
#include "data.hpp"

namespace sluice::bench {
namespace {

using gemm::CostConstants;

/// All but the clock, which would only rescale the constants that count cycles.
constexpr std::pair<const char*, double CostConstants::*> kFreeConstants[] = {
    {"dram_bytes_per_us", &CostConstants::dram_bytes_per_us},
    {"l2_bytes_per_cycle", &CostConstants::l2_bytes_per_cycle},
    {"input_load_weight", &CostConstants::input_load_weight},
    {"narrow_dram_penalty", &CostConstants::narrow_dram_penalty},
    {"stage", &CostConstants::stage},
    {"mma_step", &CostConstants::mma_step},
    {"mma_per_8_rows", &CostConstants::mma_per_8_rows},
    {"mma_fp8_per_8_rows", &CostConstants::mma_fp8_per_8_rows},
    {"issue_plain", &CostConstants::issue_plain},
    {"issue_8_bit", &CostConstants::issue_8_bit},
    {"issue_4_bit", &CostConstants::issue_4_bit},
    {"issue_per_row", &CostConstants::issue_per_row},
    {"issue_w4a8", &CostConstants::issue_w4a8},
    {"w4a8_per_row", &CostConstants::w4a8_per_row},
    {"promotion_per_row", &CostConstants::promotion_per_row},
    {"wgmma_step", &CostConstants::wgmma_step},
    {"wgmma_per_row", &CostConstants::wgmma_per_row},
    {"column_scales_factor", &CostConstants::column_scales_factor},
    {"narrow_wgmma_factor", &CostConstants::narrow_wgmma_factor},
    {"lone_warpgroup_factor", &CostConstants::lone_warpgroup_factor},
    {"shallow_pipeline_penalty", &CostConstants::shallow_pipeline_penalty},
    {"epilogue", &CostConstants::epilogue},
    {"warp_split_k", &CostConstants::warp_split_k},
    {"warp_split_k_per_warp", &CostConstants::warp_split_k_per_warp},
    {"cluster_split_k", &CostConstants::cluster_split_k},
    {"cluster_split_k_per_block", &CostConstants::cluster_split_k_per_block},
    {"cluster_split_k_per_kb", &CostConstants::cluster_split_k_per_kb},
    {"launch", &CostConstants::launch},
    {"overlapped_launch", &CostConstants::overlapped_launch},
};
static_assert(sizeof(CostConstants) == (std::size(kFreeConstants) + 1) * sizeof(double));

/// Calls `visit(key, field)` for the positive integers that a row holds.
void for_each_count(TimedTiling& timed, const auto& visit) {
  device::Tiling& tiling = timed.tiling;
  visit("m", timed.problem.rows);
  visit("n", timed.problem.n);
  visit("chunks", timed.problem.chunks);
  visit("sms", timed.sms);
  visit("tile_bytes", tiling.tile.bytes);
  visit("tile_m", tiling.rows);
  visit("warps_n", tiling.warps_n);
  visit("tiles_per_warp", tiling.tiles_per_warp);
  visit("warps_k", tiling.warps_k);
  visit("chunks_per_warp", tiling.chunks_per_warp);
  visit("cluster", tiling.cluster);
  visit("stages", tiling.stages);
  visit("tail_split", tiling.slices);
  visit("blocks_per_sm", tiling.residents);
}

TimedTiling parse_sweep_row(const Row& row) {
  TimedTiling timed{.us = row.at("us")};
  require(timed.us > 0, "us: expected a positive time, got ", timed.us);
  for_each_count(timed, [&](const char* key, int& count) {
    count = row.at(key);
    require(count > 0, key, ": expected a positive count, got ", count);
  });
  device::Tiling& tiling = timed.tiling;
  require(tiling.cluster <= 5, "cluster: expected at most 5, got ", tiling.cluster);
  tiling.engine = row.at("engine");
  tiling.multicasts = row.at("multicasts");
  tiling.tile.promotes = row.at("promotes");
  tiling.tile.has_block_scales = row.at("block_scales");
  return timed;
}

double estimated_us(const TimedTiling& timed, const CostConstants& cost) {
  return gemm::estimate_time(timed.tiling, timed.problem, {.multiprocessors = timed.sms}, cost);
}

double fastest_us(const std::vector<TimedTiling>& timings) {
  return std::ranges::min(timings, {}, &TimedTiling::us).us;
}

/// Squared errors of log time. The model only has to rank, so tilings count for less the slower
/// they are. A weak pull towards today's constants settles those that the timings leave open.
double fit_loss(const TilingSweep& sweep, const CostConstants& cost) {
  constexpr double kPull = 1e-3;
  const auto squared_log = [](double ratio) { return std::pow(std::log(ratio), 2); };
  double loss = 0;
  for (const auto& timings : sweep) {
    const double fastest = fastest_us(timings);
    for (const TimedTiling& timed : timings) {
      loss += std::pow(fastest / timed.us, 2) * squared_log(estimated_us(timed, cost) / timed.us);
    }
  }
  for (const auto& [key, constant] : kFreeConstants) {
    loss += kPull * squared_log(cost.*constant / CostConstants{}.*constant);
  }
  return loss;
}

}  // namespace

Row sweep_row(const WeightSpec& weight, TimedTiling timed) {
  Row row{{"suite", "tune"},
          {"format", TimedFormat::of(weight).name()},
          {"us", timed.us},
          {"estimate_us", estimated_us(timed, {})},
          {"k", weight.k}};
  for_each_count(timed, [&](const char* key, int count) { row[key] = count; });
  row["engine"] = timed.tiling.engine;
  row["multicasts"] = timed.tiling.multicasts;
  row["promotes"] = timed.tiling.tile.promotes;
  row["block_scales"] = timed.tiling.tile.has_block_scales;
  return row;
}

TilingSweep parse_sweep(const Row& report) {
  TilingSweep sweep;
  std::map<std::string, size_t> places;
  for (const Row& row : report.at("rows")) {
    if (row.at("suite") != "tune") continue;
    const std::string problem = Row{row.at("format"), row.at("m"), row.at("n"), row.at("k")}.dump();
    const auto [place, is_new] = places.try_emplace(problem, sweep.size());
    if (is_new) sweep.emplace_back();
    sweep[place->second].push_back(parse_sweep_row(row));
  }
  require(!sweep.empty(), "expected rows of `sluice bench tune`, got none");
  return sweep;
}

TilingSweep read_sweep(const std::filesystem::path& path) {
  std::ifstream file(path);
  if (!file) fail(ErrorCode::Io, "cannot read ", path.string());
  try {
    return parse_sweep(Row::parse(file));
  } catch (const std::exception& error) {
    fail(ErrorCode::InvalidFile, path.string(), ": ", error.what());
  }
}

Regret regret(const TilingSweep& sweep, const CostConstants& cost) {
  Regret result;
  for (const auto& timings : sweep) {
    const TimedTiling chosen = std::ranges::min(
        timings, {}, [&](const TimedTiling& timed) { return estimated_us(timed, cost); });
    const double lost = chosen.us / fastest_us(timings) - 1;
    result.mean += lost / sweep.size();
    result.worst = std::max(result.worst, lost);
  }
  return result;
}

CostConstants fit_constants(const TilingSweep& sweep) {
  // Coordinate descent with shrinking steps, since the model's max() has no gradient to follow.
  CostConstants best;
  double least = fit_loss(sweep, best);
  for (double step = 1.25; step > 1.001;) {
    const double before = least;
    const CostConstants start = best;
    for (const auto& [key, constant] : kFreeConstants) {
      for (const double factor : {step, 1 / step}) {
        CostConstants trial = best;
        trial.*constant *= factor;
        const double loss = fit_loss(sweep, trial);
        if (loss >= least) continue;
        least = loss;
        best = trial;
        break;
      }
    }
    // Constants that trade off form valleys, so go on in the direction of the whole pass.
    for (const CostConstants end = best; least < before;) {
      CostConstants trial = best;
      for (const auto& [key, constant] : kFreeConstants)
        trial.*constant *= end.*constant / start.*constant;
      const double loss = fit_loss(sweep, trial);
      if (loss >= least) break;
      least = loss;
      best = trial;
    }
    if (least >= 0.995 * before) step = std::sqrt(step);
  }
  return best;
}

std::vector<Row> fit_report(const TilingSweep& sweep) {
  const CostConstants today;
  const CostConstants refitted = fit_constants(sweep);
  std::vector<Row> rows;
  const auto add = [&](const char* key, double before, double after) {
    const auto text = [](double value) {
      return concat(std::setw(9), std::setprecision(4), value);
    };
    rows.push_back({{"name", key}, {"today", text(before)}, {"refitted", text(after)}});
  };
  const Regret before = regret(sweep, today);
  const Regret after = regret(sweep, refitted);
  add("mean regret, %", 100 * before.mean, 100 * after.mean);
  add("worst regret, %", 100 * before.worst, 100 * after.worst);
  for (const auto& [key, constant] : kFreeConstants) add(key, today.*constant, refitted.*constant);
  return rows;
}

}  // namespace sluice::bench

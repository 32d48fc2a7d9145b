#include "ops/moe/one_token.hpp"

#include <bit>

#include "ops/linear/schedule.hpp"
#include "ops/moe/schedule.hpp"
#include "ops/routing/router.hpp"

namespace sluice {
namespace {

using device::Tiling;

LinearSpec slot_spec(const MoeSpec& spec, bool is_down) {
  return {.weight = (is_down ? spec.down : spec.gate_up).weight,
          .max_rows = 1,
          .output = row_type(spec),
          .gate = is_down ? std::nullopt : std::optional(spec.gate),
          .batch_invariant = spec.batch_invariant};
}

/// For the partial results of all slots.
int inbox_bytes(const MoeSpec& spec, int channels) {
  return static_cast<int>(2 * spec.top_k * channels);
}

/// Those that take one wave. With more, the grouped GEMM's persistent blocks do better.
std::vector<Tiling> slot_tilings(const MoeSpec& spec, bool is_down, DeviceProperties device) {
  const int slots = static_cast<int>(spec.top_k);
  gemm::Problem problem = problem_of(slot_spec(spec, is_down), device);
  problem.rows = 1;
  problem.needs_one_wave = true;
  // One slot's share of the GPU.
  device.multiprocessors = gemm::usable_sms(is_down ? slots : 1, device) / slots;
  if (device.multiprocessors == 0) return {};
  gemm::CostConstants cost;
  cost.dram_bytes_per_us /= slots;
  const int least = device::divide_up(problem.n, device.multiprocessors);
  const int most = std::clamp<int>(std::bit_ceil<unsigned>(least), 128, 512);
  problem.scratch_bytes = is_down ? inbox_bytes(spec, most) : 0;

  std::vector<Tiling> tilings = gemm::candidate_tilings(problem, device);
  std::erase_if(tilings, [&](const Tiling& tiling) {
    return tiling.engine != device::Engine::Streaming || tiling.cluster > 1 ||
           tiling.channels() < least || tiling.channels() > most ||
           (spec.batch_invariant && tiling.warps_k > 1);
  });
  std::ranges::stable_sort(tilings, {}, [&](const Tiling& tiling) {
    // The first GEMM can load nothing early, so it is idle until a whole stage has come.
    const double start =
        is_down ? 0 : device.multiprocessors * tiling.weight_bytes() / cost.dram_bytes_per_us;
    return start + gemm::estimate_time(tiling, problem, device, cost);
  });
  return tilings;
}

/// A second GEMM that must find its routes before it can load is let in sooner than others.
device::Pacing slot_pacing(const MoeSpec& spec, const Tiling& tiling, int chunks, bool is_down) {
  device::Pacing pacing = gemm::choose_pacing(tiling, chunks);
  if (!spec.routing) return pacing;
  pacing.handover = is_down ? std::max(pacing.handover, tiling.stages - 1)
                            : std::clamp(chunks / tiling.chunks() / 4, 2, 8);
  return pacing;
}

BuiltinKernel slot_kernel(const MoeSpec& spec, bool is_down, const Tiling& tiling) {
  const std::string route =
      spec.routing ? concat("ChosenRoute<", template_arguments(*spec.routing), ">") : "GivenRoute";
  return gemm::bank_kernel(tiling, gemm_types(slot_spec(spec, is_down)),
                           {.name = is_down ? "token_down" : "token_gate_up",
                            .type = is_down ? "TokenDown" : "TokenGateUp",
                            .arguments = "TokenArguments",
                            .headers = {"ops/moe/kernels/one_token.cuh"},
                            .more = concat(", ", route, is_down ? concat(", ", spec.top_k) : "")});
}

}  // namespace

std::array<std::vector<Tiling>, 2> OneTokenLayer::candidates(const MoeSpec& spec,
                                                             const DeviceProperties& device) {
  const auto converts_rows = [](const BankSpec& bank) {
    return takes_quantized_input(bank.weight) || bank.weight.act_order;
  };
  if (device.compute_capability != 90 || spec.portable || spec.shared_expert || spec.top_k < 2 ||
      spec.top_k > gemm::most_cluster_blocks(device) || converts_rows(spec.gate_up) ||
      converts_rows(spec.down))
    return {};
  return {slot_tilings(spec, false, device), slot_tilings(spec, true, device)};
}

std::optional<OneTokenLayer::Tilings> OneTokenLayer::choose_tilings(
    const MoeSpec& spec, const DeviceProperties& device) {
  const auto [gate_up, down] = candidates(spec, device);
  if (gate_up.empty() || down.empty()) return {};
  return Tilings{gate_up.front(), down.front()};
}

OneTokenLayer::OneTokenLayer(const MoeSpec& spec, const Tilings& tilings, KernelList& kernels)
    : spec_(spec),
      tilings_(tilings),
      kernels_{kernels.add(slot_kernel(spec, false, tilings[0])),
               kernels.add(slot_kernel(spec, true, tilings[1]))} {}

std::string OneTokenLayer::describe() const {
  return concat(spec_.routing ? "routing and " : "", gemm::describe(tilings_[0]), ", then ",
                gemm::describe(tilings_[1]), " and the sum");
}

void OneTokenLayer::launch(const MoeOperands& operands, const MoeWorkspace& workspace,
                           const device::TokenArguments& common, Launches& launches) const {
  device::TokenArguments arguments = common;
  for (const bool is_down : {false, true}) {
    const Tiling& tiling = tilings_[is_down];
    const KernelId kernel = kernels_[is_down];
    arguments.gemm =
        bank_arguments(slot_spec(spec_, is_down), tiling,
                       is_down ? workspace.down(operands) : workspace.gate_up(operands));
    arguments.gemm.pacing = slot_pacing(spec_, tiling, arguments.gemm.weight.chunks, is_down);
    const int slots = static_cast<int>(spec_.top_k);
    launches.add(
        kernel,
        pdl_launch({slots, device::divide_up(arguments.gemm.weight.n, tiling.channels())},
                   gemm::threads_with_padding(tiling, launches.registers(kernel)),
                   tiling.shared_bytes() + (is_down ? inbox_bytes(spec_, tiling.channels()) : 0),
                   is_down ? slots : 1),
        arguments);
  }
}

}  // namespace sluice

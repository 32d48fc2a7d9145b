#include "ops/grouped/runner.hpp"

#include <algorithm>

#include "ops/grouped/reference.hpp"
#include "runtime/host.hpp"
#include "runtime/operands.hpp"
#include "sluice/runtime/context.hpp"
#include "weights/pack/packed_state.hpp"

namespace sluice {
namespace {

std::vector<BankGemm> choose_products(const GroupedRunner::Specs& specs,
                                      const DeviceProperties& device) {
  std::vector<BankGemm> products;
  for (const BankGemmSpec& spec : specs) {
    products.push_back({spec, device, products.empty() ? nullptr : &products.back()});
  }
  return products;
}

}  // namespace

GroupedRunner::GroupedRunner(const Stream& stream, const Specs& specs, Status status)
    : stream_(stream), status_(std::move(status)), gate_(specs[0].linear.gate.value_or(Gate{})) {
  require_not_capturing("making a grouped plan", stream);
  if (stream.device().is_host()) return;
  products_ = choose_products(specs, stream.context().properties());
  BankGemm::load(stream, products_);
}

void GroupedRunner::precompile(const Specs& specs, const DeviceProperties& device) {
  precompile_builtins(
      {BankGemm::kernels(choose_products(specs, device)), pack_kernels(specs[0].linear.weight)},
      device);
}

void GroupedRunner::run(const Stream& stream, device::Routes routes, const RowGroups& arrays,
                        const GroupedOperands& operands, const GroupedOperands* partner) const {
  if (routes.groups == 0) return;
  routes.status = record_of(status_);
  if (products_.empty()) {
    for (const GroupedOperands* side : {&operands, partner}) {
      if (side == nullptr) continue;
      host::enqueue(stream.backend(), status_,
                    [routes, side = *side, gate = gate_, held = arrays](auto*) {
                      grouped_reference(routes, side, gate);
                    });
    }
    return;
  }
  cuda::Submission submission(cuda::StreamState::of(stream));
  for (const TensorView* view :
       {&arrays.indices, &arrays.rows, &arrays.offsets, &arrays.scale_offsets, &status_.view()}) {
    submission.use(view->owner);
  }
  const double mean_rows =
      std::min<double>(1.0 * routes.output_rows / routes.groups, routes.most_rows);
  const auto serves = [&](const BankGemm& product) {
    return routes.groups <= product.load().groups && mean_rows <= product.load().mean_rows;
  };
  std::find_if(products_.begin(), products_.end() - 1, serves)
      ->launch(submission, {.operands = operands, .partner = partner, .routes = routes});
}

std::vector<int64_t> height_ranges(int64_t most) {
  std::vector<int64_t> heights{1, 8, 16, 32, 64, 128};
  std::erase_if(heights, [&](int64_t height) { return height >= most; });
  heights.push_back(std::min<int64_t>(most, 512));
  return heights;
}

}  // namespace sluice

#pragma once

// Plan<Spec, Operands>, for the one source file of an operation that instantiates it. That file
// specialises Op<Spec>, on the base OpOf<NamePlan>, with only what is the operation's own:
//
//   static constexpr const char* kName;
//   static void check(const Spec&);
//   static Symbols symbols(const Spec&);
//   static OperandTable table(const Operands&);                  see operand_table.hpp
//   static void reference(const Spec&, const Operands&, device::FaultRecord*);
//   Op(const Spec&, KernelList&);                                the schedule; it needs no GPU
//   void launch(const Spec&, const Operands&, Launches&) const;
//
// and, where it has them:
//
//   static void check(const Spec&, const Operands&);             what the table cannot say
//   static std::string name(const Spec&);                        for faults, in place of kName
//   static std::vector<BuiltinKernel> packers(const Spec&);      for precompile
//   void prepare(const Spec&, detail::PlanCore&);                set-up that needs the GPU
//   auto workspace(const Spec&, Carver&, int64_t size) const;    never less for a larger size
//   static int64_t size(const Spec&, const Operands&);           if it is not the table's
//   std::string describe(const Spec&, int64_t size) const;

#include <numeric>

#include "plan/core.hpp"
#include "runtime/host.hpp"
#include "sluice/runtime/context.hpp"

namespace sluice {

template <class Spec>
struct Op;

template <class PlanType>
struct OpOf {
  using Spec = typename PlanType::Spec;
  using Operands = typename PlanType::Operands;
};

namespace detail {

template <class Spec>
struct PlanState : PlanCore {
  using Op = sluice::Op<Spec>;

  /// Tests add `choices` of schedule, for a constructor of Op that takes them.
  template <class... Choices>
  PlanState(const Stream& stream, const Spec& spec, const Choices&... choices)
      : PlanCore(stream, checked_name(spec), polls(spec)),
        spec(spec),
        contract(contract_for<typename Op::Operands>()) {
    if (stream.device().is_host()) return;
    const Context context = stream.context();
    KernelList kernels(context.properties(), &context);
    op.emplace(spec, kernels, choices...);
    narrow = add_narrowing(kernels);
    load(kernels);
    if constexpr (requires { &Op::prepare; }) op->prepare(spec, *this);
    reserve(bytes_for(contract.size().most));
  }

  template <class Operands>
  static const OperandTable& table() {
    static const auto* const rows = [] {
      const Operands blank{};
      return new OperandTable(finished(Op::table(blank), &blank));
    }();
    return *rows;
  }

  template <class Operands>
  Contract contract_for() const {
    return {table<Operands>(), Op::symbols(spec), home().device()};
  }

  static std::optional<KernelId> add_narrowing(KernelList& kernels) {
    if (std::ranges::none_of(table<typename Op::Operands>(), &OperandRow::is_narrowed)) return {};
    return kernels.add(Narrowing::kernel());
  }

  template <class Operands>
  void execute(const Stream& stream, const Contract& terms, const Operands& operands) const {
    check_stream(stream);
    CheckedCall call;
    terms.check(&operands, call);
    if constexpr (requires { Op::check(spec, operands); }) Op::check(spec, operands);
    if (!call.has_work) return;
    if (!op) return run_on_host(stream, operands);

    Launches launches(*this, stream);
    if constexpr (requires { Op::size(spec, operands); }) call.size = Op::size(spec, operands);
    const cuda::AreaBytes bytes =
        launches.has_private_workspace() ? bytes_for(call.size) : most_bytes();
    if (call.needs_narrowing) return launch_narrowed(launches, call, bytes, operands);
    launches.begin(call, bytes);
    op->launch(spec, operands, launches);
  }

  const Spec spec;
  const Contract contract;
  std::optional<Op> op;  ///< None on the host context.
  std::optional<KernelId> narrow;

 private:
  static std::string checked_name(const Spec& spec) {
    Op::check(spec);
    if constexpr (requires { Op::name(spec); }) {
      return Op::name(spec);
    } else {
      return Op::kName;
    }
  }

  static std::optional<bool> polls(const Spec& spec) {
    if constexpr (HasFaults<Spec>) return spec.poll_faults;
    return std::nullopt;
  }

  cuda::AreaBytes bytes_for([[maybe_unused]] int64_t size) const {
    Carver measure;
    if constexpr (requires { &Op::workspace; }) (void)op->workspace(spec, measure, size);
    return measure.taken();
  }

  template <class Operands>
  [[gnu::noinline]] void launch_narrowed(Launches& launches, const CheckedCall& call,
                                         cuda::AreaBytes bytes, const Operands& operands) const {
    Operands narrowed = operands;
    Carver measure;
    (void)Narrowing(table<Operands>(), &narrowed, measure);
    bytes.back() = measure.taken().back();
    launches.begin(call, bytes);
    narrowed = operands;
    const Narrowing steps(table<Operands>(), &narrowed, launches.workspace());
    launches.add(*narrow, Narrowing::config(steps.before), steps.before);
    op->launch(spec, narrowed, launches);
    launches.add(*narrow, Narrowing::config(steps.after), steps.after);
  }

  template <class Operands>
  [[gnu::noinline]] void run_on_host(const Stream& stream, const Operands& operands) const {
    const std::optional<Status>& status = lane(stream, stream.is_capturing()).status;
    const auto work = [spec = spec, operands, faults = status ? record_of(*status) : nullptr] {
      Operands narrowed = operands;
      Carver room = Carver::on_host();
      const Narrowing steps(table<Operands>(), &narrowed, room);
      steps.before.run();
      Op::reference(spec, narrowed, faults);
      steps.after.run();
    };
    host::enqueue(stream.backend(), work, status ? status->view().owner : nullptr);
  }
};

}  // namespace detail

template <class Spec, class Operands>
Plan<Spec, Operands>::Plan(const Stream& stream, const Spec& spec)
    : Plan::Handle(std::make_shared<detail::PlanState<Spec>>(stream, spec)) {}

template <class Spec, class Operands>
void Plan<Spec, Operands>::precompile(const Spec& spec, const DeviceProperties& device) {
  Op<Spec>::check(spec);
  KernelList kernels(device);
  (void)Op<Spec>(spec, kernels);
  detail::PlanState<Spec>::add_narrowing(kernels);
  if constexpr (requires { &Op<Spec>::packers; }) {
    for (const BuiltinKernel& kernel : Op<Spec>::packers(spec)) kernels.add(kernel);
  }
  precompile_builtins(kernels.own, device);
}

template <class Spec, class Operands>
const std::vector<OperandInfo>& Plan<Spec, Operands>::operands() {
  const OperandTable& table = detail::PlanState<Spec>::template table<Operands>();
  static const auto* const rows = new std::vector<OperandInfo>(table.begin(), table.end());
  return *rows;
}

template <class Spec, class Operands>
void Plan<Spec, Operands>::execute(const Stream& stream, const Operands& operands) const {
  this->backend().execute(stream, this->backend().contract, operands);
}

template <class Spec, class Operands>
const Spec& Plan<Spec, Operands>::spec() const {
  return this->backend().spec;
}

template <class Spec, class Operands>
std::string Plan<Spec, Operands>::describe(int64_t rows) const {
  const detail::PlanState<Spec>& state = this->backend();
  const detail::Extent size = state.contract.size();
  require_range(size.name.c_str(), rows, 0, size.most);
  if (!state.op) return "fp64 reference";
  if constexpr (requires { &Op<Spec>::describe; }) return state.op->describe(state.spec, rows);
  std::string names;
  for (size_t i = 0; i + state.narrow.has_value() < state.kernel_names().size(); ++i) {
    names += (i > 0 ? ", then " : "") + state.kernel_names()[i];
  }
  return names;
}

template <class Spec, class Operands>
int64_t Plan<Spec, Operands>::workspace_bytes() const {
  const cuda::AreaBytes& bytes = this->backend().most_bytes();
  return std::reduce(bytes.begin(), bytes.end());
}

template <class Spec, class Operands>
bool Plan<Spec, Operands>::is_ready() const {
  return !this->backend().op || this->backend().kernels().is_loaded();
}

template <class Spec, class Operands>
const Status& Plan<Spec, Operands>::status() const requires detail::HasFaults<Spec> {
  return this->backend().status();
}

}  // namespace sluice

#pragma once

#include <memory>

#include "formats/conversion.hpp"
#include "formats/expert_stacks.hpp"
#include "formats/mapped_file.hpp"

namespace sluice {

/// A matrix of a plain model: a layer's weight, or one expert's part of a stack.
struct PlainLayer {
  std::string name;
  std::string tensor;  ///< That holds it.
  int64_t n = 0;
  int64_t k = 0;
  std::string bank{};  ///< Empty unless it is an expert.
  std::shared_ptr<const ExpertStack> stack{};
  int64_t expert = 0;
  size_t bank_in_stack = 0;
  std::string reason_to_keep{};  ///< Empty if it is to be quantised.

  [[nodiscard]] bool is_quantized() const { return reason_to_keep.empty(); }
  /// What the source calls it, or its stack.
  [[nodiscard]] std::string source_name() const;
};

/// The model's matrices and those of its `stacks`, each with any reason to keep it that holds in
/// all conventions. Throws InvalidArgument for a pattern that matches none.
std::vector<PlainLayer> choose_layers(const Conversion& conversion,
                                      const std::vector<ExpertStack>& stacks,
                                      const QuantizeCheckpointOptions& options);

/// Calls `visit` with consecutive bands of the rows of W[N, K].
void for_each_plain_band(const Conversion& conversion, const PlainLayer& layer,
                         const BandVisitor& visit);

/// Calls `action`, and adds the file and tensor to its complaint about a NaN or infinity.
template <class Action>
auto naming_tensor(const Conversion& conversion, const PlainLayer& layer, const Action& action) {
  try {
    return action();
  } catch (const Error& error) {
    fail_file(conversion.file_of(layer.tensor), "tensor '", excerpt(layer.tensor),
              "': ", error.what());
  }
}

}  // namespace sluice

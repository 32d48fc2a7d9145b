#pragma once

#include <string_view>

namespace sluice {

/// Throws InvalidFile for a cubin or fatbin that is cut short, or for what is neither those nor
/// PTX. The driver is given no size, and would read past the end.
void require_whole_image(std::string_view image);

}  // namespace sluice

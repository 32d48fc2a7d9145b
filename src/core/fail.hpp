#pragma once

#include <locale>
#include <sstream>
#include <string>

#include "sluice/core/error.hpp"

namespace sluice {

template <class... Parts>
std::string concat(const Parts&... parts) {
  std::ostringstream text;
  text.imbue(std::locale::classic());  // Generated source must not get digit separators.
  (text << ... << parts);
  return std::move(text).str();
}

template <class... Parts>
[[noreturn, gnu::cold, gnu::noinline]] void fail(ErrorCode code, const Parts&... parts) {
  throw Error(code, concat(parts...));
}

/// Throws InvalidArgument. The message is built only on failure, so pass its parts unformatted.
template <class... Parts>
void require(bool condition, const Parts&... parts) {
  if (!condition) [[unlikely]] {
    fail(ErrorCode::InvalidArgument, parts...);
  }
}

}  // namespace sluice

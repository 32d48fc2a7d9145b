#pragma once

#include <gmock/gmock.h>

#include <string>

#include "sluice/core/error.hpp"

namespace sluice::test {

/// Matches a callable that throws sluice::Error with this code and this text in its message.
inline auto fails_with(ErrorCode code, const std::string& text) {
  return testing::Throws<Error>(
      testing::AllOf(testing::Property(&Error::code, code),
                     testing::Property(&Error::what, testing::HasSubstr(text))));
}

inline auto refuses(const std::string& text) {
  return fails_with(ErrorCode::InvalidArgument, text);
}

}  // namespace sluice::test

#pragma once

#include "sluice/core/error.hpp"
#include "sluice/core/tensor.hpp"
#include "sluice/formats/checkpoint.hpp"
#include "sluice/formats/convert.hpp"
#include "sluice/formats/numbers.hpp"
#include "sluice/formats/quantize.hpp"
#include "sluice/jit/compiler.hpp"
#include "sluice/ops/linear.hpp"
#include "sluice/ops/linear_check.hpp"
#include "sluice/runtime/context.hpp"
#include "sluice/runtime/launch.hpp"

#pragma once

#include "../context.hpp"

// From a wrong tensor to the operator that made it, and to its line.
namespace shardiff {

// Sets the wrong operator, and moves the place to its module if that is narrower.
void locate_operator(const DiagnosisContext& context, Culprit& culprit);

// Once the cause is known, which may have moved the place.
void add_source(const DiagnosisContext& context, Culprit& culprit);

}  // namespace shardiff

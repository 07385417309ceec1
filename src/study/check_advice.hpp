#pragma once

#include "shardiff/judge/judgement.hpp"
#include "shardiff/ops/operator.hpp"

// What check must assume about the code that wrote the files.
namespace shardiff {

[[nodiscard]] std::string assumption_note(const Operator& op, const Case& config,
                                          const Json& given);

// The unsharded side is usually right. Where it seems not to be, this points the remedies and
// notes at what was assumed: the constants, the names and the dtype.
void question_assumptions(const Evidence& evidence, const Case& config, const Json& given,
                          Judgement& judgement);

}  // namespace shardiff

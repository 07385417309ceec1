#pragma once

#include "shardiff/report/bodies.hpp"

// The sentences for what the judge of a step has found.
namespace shardiff {

// "tokens 3, 16 to 31", or "every token" if there are `extent` of them.
[[nodiscard]] std::string runs_text(const std::string& noun, const std::set<Index>& numbers,
                                    Index extent = 0);
[[nodiscard]] std::string selection_text(const Selection& selection);
[[nodiscard]] std::string noun_for(IndexKind kind);
// "div" for aten::div.
[[nodiscard]] std::string operator_text(const std::string& name);
// Where there is no module, an event happened outside the model.
[[nodiscard]] Strings place_names(const std::vector<std::optional<std::string>>& modules);
[[nodiscard]] std::string factors_text(const why::UnevenRows& found);
[[nodiscard]] std::string errors_text(const why::LostPrecision& found);

[[nodiscard]] Finding finding_for(const StepCause& cause);
[[nodiscard]] std::string observation_text(const StepFault& fault);
[[nodiscard]] Missing gap_text(const gap::Any& gap);
[[nodiscard]] std::string note_for(const remark::Any& remark);
[[nodiscard]] std::string note_for(const TwinLoss& loss, double sensitivity);

}  // namespace shardiff

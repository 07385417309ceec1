#pragma once

#include <string>

#include "shardiff/report/document.hpp"

// What turns each kind of report into a Document.
namespace shardiff {

void describe(const Report& report, const JudgedBody& body, Document& document);
void describe(const Report& report, const NormsBody& body, Document& document);
void describe(const Report& report, const ComparedBody& body, Document& document);
void describe(const Report& report, const AlgorithmsBody& body, Document& document);
void describe(const Report& report, const LogBody& body, Document& document);
void describe(const Report& report, const SweepBody& body, Document& document);
void describe(const Report& report, const DiffBody& body, Document& document);
void describe(const Report& report, const ReplayBody& body, Document& document);
void describe(const Report& report, const DoctorBody& body, Document& document);

// Pieces that several of them use.
inline constexpr std::size_t kScreenRows = 12;
[[nodiscard]] std::string short_number(std::optional<double> number, int digits = 3);
// A percentage, or a power of ten for what is too small for one.
[[nodiscard]] std::string relative_size(double size);
[[nodiscard]] std::string problem_title(const Report& report);
[[nodiscard]] std::string gemm_shape(const GemmEntry& gemm);
// A tensor's name, the share of its elements that differ, their largest gap, and assert_close's
// answer.
[[nodiscard]] Strings difference_cells(const TensorEntry& tensor);
// Shows a screenful: faults, then differences, spread over the table so that their growth shows.
// The whole table goes with the details. `verdicts` has one for each row. Rows that the text
// names are always shown.
void add_screenful(Document& document, const Table& all, const std::vector<Outcome>& verdicts,
                   const Strings& named = {});
// The summary, the first fault and the table of end results of two captured steps.
void describe_step(const Report& report, const StepEntry& step, Document& document);
void describe_implementations(const StepEntry& step, Document& document);
void describe_plain_runs(const StepEntry& step, Document& document);
void describe_rounding(const RoundingAccount& account, Document& document);
void add_causes(const Report& report, Document& document);

}  // namespace shardiff

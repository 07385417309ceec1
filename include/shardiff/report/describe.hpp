#pragma once

#include <string>

#include "shardiff/config/json.hpp"
#include "shardiff/report/document.hpp"

// What turns each kind of report into a Document.
namespace shardiff {

void describe_judgement(const Json& report, Document& document);
void describe_norms(const Json& report, Document& document);
void describe_comparison(const Json& report, Document& document);
void describe_algorithms(const Json& report, Document& document);
void describe_log(const Json& report, Document& document);
void describe_sweep(const Json& report, Document& document);
void describe_diff(const Json& report, Document& document);
void describe_replay(const Json& report, Document& document);
void describe_doctor(const Json& report, Document& document);

// Pieces that several of them use.
[[nodiscard]] std::string short_number(const Json& number, int digits = 3);
[[nodiscard]] Strings strings_of(const Json& list);

[[nodiscard]] std::string problem_title(const Json& report);

[[nodiscard]] std::string gemm_shape(const Json& gemm);
// Of a tensor, a layer or a cause.
[[nodiscard]] bool is_bad(const Json& entry);
// A tensor's name, the share of its bits that differ, their largest gap, and assert_close's answer.
[[nodiscard]] Strings difference_cells(const Json& tensor);
// Shows a screenful: faults, then differences, spread over the table so that their growth shows.
// The whole table goes with the details.
void add_screenful(Document& document, const Table& all, const Json& entries);
void add_causes(const Json& report, Document& document);

}  // namespace shardiff

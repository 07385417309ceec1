#pragma once

#include <optional>

#include "command.hpp"
#include "shardiff/io/output_file.hpp"
#include "shardiff/report/render.hpp"

namespace shardiff {

// Where a command's report goes. Making one proves that it can be written.
class Output {
 public:
  explicit Output(const Arguments& arguments);
  [[nodiscard]] bool writes_json() const { return json_.has_value(); }
  // Writes one of many reports as a line of the JSON file.
  void add_line(Report report);
  // Writes the report, unless lines were written, and prints it. Returns the exit status.
  int finish(Report report);

 private:
  const Arguments& arguments_;
  ReportFormat format_;
  std::optional<OutputFile> json_;
  bool has_lines_ = false;
};

void print_report(const Report& report, ReportFormat format);
[[nodiscard]] ReportFormat format_from(const Arguments& arguments);

}  // namespace shardiff

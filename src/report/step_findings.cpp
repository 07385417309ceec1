// The judgement of a step, as the fields of a report.
#include <fmt/format.h>

#include <algorithm>

#include "shardiff/report/findings.hpp"
#include "shardiff/trace/limits.hpp"
#include "step_words.hpp"

namespace shardiff {
namespace {

constexpr std::size_t kMostFrames = 8;

FaultMap fault_map(const WrongMap& map) {
  FaultMap entry{
      map.axis == IndexKind::rank ? "rank, in the order of its own rows" : noun_for(map.axis),
      map.extent};
  for (const auto& [of, number, cells] : map.strips) {
    const char* noun = of == IndexKind::rank ? "rank" : "seq.";
    entry.labels.push_back(of ? fmt::format("{} {}", noun, number) : "whole");
    entry.strips.push_back(cells);
  }
  return entry;
}

FaultPlace fault_place(const StepFault& fault) {
  Strings rows;
  for (const Selection& each : fault.rows) rows.push_back(selection_text(each));
  FaultPlace place{.module = shown_name(fault.place),
                   .class_name = fault.class_name,
                   .tensor = fault.tensor,
                   .pass = fault.pass,
                   .step = fault.step,
                   .ranks = fault.ranks,
                   .rows = joined(rows, " of "),
                   .columns = fault.columns ? selection_text(*fault.columns) : "",
                   .difference = figure(fault.difference),
                   .factor = fault.factor,
                   .observation = observation_text(fault)};
  for (const WrongMap& map : fault.maps) place.maps.push_back(fault_map(map));
  if (fault.source) place.line = {fault.source->kind, fault.source->operator_name};
  return place;
}

// The faulty side's frames, and then as many of the other's as there is room for, or else one.
std::vector<SourceEntry> source_entries(const StepFault& fault) {
  std::vector<SourceEntry> entries;
  if (!fault.source) return entries;
  const auto& frames = fault.source->frames;
  const std::size_t first = frames[fault.side].empty() ? 1 - fault.side : fault.side;
  for (const std::size_t side : {first, 1 - first}) {
    const bool leaves_room = side == first && !frames[1 - side].empty();
    for (const SourceFrame& frame : frames[side]) {
      if (entries.size() < kMostFrames - (leaves_room ? 1 : 0))
        entries.push_back({kSideNames[side], frame.file, frame.line, frame.function});
    }
  }
  return entries;
}

std::optional<Finding> cause_of(const std::optional<StepFault>& fault) {
  if (!fault || !fault->cause) return std::nullopt;
  Finding finding = finding_for(*fault->cause);
  if (!finding.tensors.empty()) return finding;  // a layer's, which is placed already
  const std::string place = shown_name(fault->place);
  return finding.found_in(kSideNames[fault->side], fault->tensor.empty() ? place : fault->tensor,
                          place);
}

bool shows_lost_twins(const StepJudgement& step) {
  return step.sensitivity > kTwinGrowth * kTwinLimit && std::isfinite(step.sensitivity);
}

// A fault's cause stands alone. Without one, the layers say why their bits differ.
std::vector<Finding> causes_of(const StepJudgement& step) {
  std::vector<Finding> causes;
  if (const auto cause = cause_of(step.fault)) causes.push_back(*cause);
  if (auto cause = cause_of(step.allowed_fault); cause && !cause->allowed) {
    cause->allowed = true;
    causes.push_back(*cause);
  }
  if (step.parting) {
    const std::string tensor =
        step.rounding.value_or(RoundingAccount{}).first_different.value_or("model");
    causes.push_back(finding_for({Cause::nondeterministic, Basis::recomputed,
                                  why::OtherBits{step.parting->operator_name}})
                         .found_in("both", tensor));
  }
  if (step.near_ties.count > 0 && !step.fault) {
    const Strings places = place_names(step.near_ties.modules);
    causes.push_back(finding_for({Cause::near_tie, Basis::recomputed, step.near_ties})
                         .found_in("both", places.front(), places.front()));
    causes.back().tensors = places;
  }
  const auto table = std::ranges::max_element(step.lost_twins, {}, &TwinLoss::rounding);
  if (table != step.lost_twins.end() && table->rounding > 0 && !step.fault &&
      shows_lost_twins(step)) {
    const Strings places = place_names(table->modules);
    causes.push_back(
        finding_for({Cause::rounded_table, Basis::allowed,
                     why::RoundedTable{table->dtype, table->rounding < unit_of(table->dtype)}})
            .found_in(kSideNames[table->side], places.front(), places.front()));
  }
  if (!step.fault)
    causes.insert(causes.end(), step.layers.causes.begin(), step.layers.causes.end());
  return causes;
}

Strings notes_of(const StepJudgement& step) {
  Strings notes;
  for (const auto& remark : step.remarks) notes.push_back(note_for(remark));
  for (const TwinLoss& loss : step.lost_twins) {
    // A table is named as a cause.
    const bool is_slight = loss.kind == StepEvent::Kind::table &&
                           (is_pass(step.verdict) || loss.rounding < kCoarseNoise);
    if (shows_lost_twins(step) && !is_slight) notes.push_back(note_for(loss, step.sensitivity));
  }
  if (!step.fault) notes.insert(notes.end(), step.layers.notes.begin(), step.layers.notes.end());
  if (!step.has_twins && is_pass(step.verdict))
    notes.emplace_back(
        "Without twins, a fault that is smaller than rounding is not seen. python -m shardiff "
        "record and shardiff.capture() make twins by default, and find far smaller ones.");
  return notes;
}

StepEntry step_entry(const StepJudgement& step) {
  StepEntry entry{.twins = step.has_twins,
                  .steps = step.steps,
                  .results = step.results,
                  .near_ties = step.near_ties.count,
                  .depth = step.depth,
                  .rounding = step.rounding,
                  .mapping = step.mapping,
                  .tokens = step.tokens,
                  .log_probabilities = step.log_probabilities};
  if (auto& gap = entry.log_probabilities) {
    for (double* each :
         {&gap->mean, &gap->largest, &gap->divergence, &gap->errors.front(), &gap->errors.back()})
      *each = figure(*each);
    for (OperatorShare& each : gap->shares) each.share = figure(each.share);
  }
  if (step.fault) entry.fault = fault_place(*step.fault);
  for (const TwinLoss& loss : step.lost_twins)
    entry.lost_twins.push_back(
        {kSideNames[loss.side], loss.what, place_names(loss.modules),
         loss.line ? fmt::format("{}:{}", loss.line->file, loss.line->line) : "", loss.reason});
  for (const auto& [side, tensors, sensitivity] : step.plain_runs)
    entry.plain_runs.push_back({kSideNames[side], tensors, figure(sensitivity)});
  for (auto& point : entry.depth) {
    point.twins = figure(point.twins);
    point.real = figure(point.real);
  }
  if (entry.rounding) {
    for (double& error : entry.rounding->errors) error = figure(error);
    for (auto& source : entry.rounding->sources) source.share = figure(source.share);
    for (auto& [what, tolerance] : entry.rounding->tolerances) tolerance = figure(tolerance);
  }
  for (auto& result : entry.results) {
    result.difference = figure(result.difference);
    result.limit = figure(result.limit);
  }
  return entry;
}

}  // namespace

JudgedBody& add_step(Report& report, const StepJudgement& step) {
  Judgement whole{.verdict = step.verdict,
                  .tensors = step.layers.tensors,
                  .causes = causes_of(step),
                  .layers = step.layers.layers,
                  .first_different = step.layers.first_different,
                  .jump = step.layers.jump,
                  .shared_inaccuracies = step.layers.shared_inaccuracies,
                  .notes = notes_of(step)};
  if (const auto place = step.fault ? step.fault->place : step.faulty_layer)
    whole.first_faulty = shown_name(*place);
  for (const auto& gap : step.gaps) whole.missing.push_back(gap_text(gap));
  // Without the capture, near-ties can go different ways, and so further apart than they were here.
  if (!is_pass(step.verdict) || step.near_ties.count > 0) {
    for (auto& tensor : whole.tensors) tensor.suggested.reset();
  }
  JudgedBody& body = add_judgement(report, whole, true);
  const auto count = [](const Compared& each) { return CountEntry{each.compared, each.total}; };
  body.coverage = {count(step.modules), count(step.parameters), count(step.gradients),
                   count(step.updates), figure(step.sensitivity)};
  body.step = step_entry(step);
  body.source = step.fault ? source_entries(*step.fault) : source_entries({.source = step.parting});
  return body;
}

}  // namespace shardiff

// The JSON key of every field. A released key never changes its name or its meaning.
#include "shardiff/report/json.hpp"

#include "json_fields.hpp"

namespace shardiff {

template <class Field>
void fields(Field& field, CauseEntry& entry) {
  field("name", entry.name);
  field("verdict", entry.verdict);
  field.newer("basis", entry.basis);
  field("evidence", entry.evidence);
  field("fit", entry.fit);
  field.if_set("remedy", entry.remedy);
  field.if_set("tensor", entry.tensor);
  field.if_set("tensors", entry.tensors);
  field.if_set("side", entry.side);
  field.if_set("layer", entry.layer);
  field.if_set("allowed", entry.allowed);
}

template <class Field>
void fields(Field& field, HashEntry& entry) {
  field("unsharded", entry.unsharded);
  field("sharded", entry.sharded);
  field.if_set("expected", entry.expected);
  field.if_set("actual", entry.actual);
}

template <class Field>
void fields(Field& field, UlpBucket& entry) {
  field("up_to", entry.up_to);
  field("count", entry.count);
}

template <class Field>
void fields(Field& field, BitwiseEntry& entry) {
  field("different", entry.different);
  field.or_null("first_at", entry.first_at);
  field("max_abs", entry.max_abs);
  field("max_ulps", entry.max_ulps);
  field("ulp_histogram", entry.ulp_histogram);
}

template <class Field>
void fields(Field& field, ToleranceEntry& entry) {
  field("rtol", entry.rtol);
  field("atol", entry.atol);
  field("mismatched", entry.mismatched);
  field.or_null("max_abs", entry.max_abs);
  field.or_null("max_abs_at", entry.max_abs_at);
  field.or_null("max_rel", entry.max_rel);
  field.or_null("max_rel_at", entry.max_rel_at);
}

template <class Field>
void fields(Field& field, MapEntry& entry) {
  field("cells", entry.cells);
  field("largest", entry.largest);
  field("row_cuts", entry.row_cuts);
  field("column_cuts", entry.column_cuts);
}

template <class Field>
void fields(Field& field, TensorEntry& entry) {
  field("name", entry.name);
  field("dtype", entry.dtype);
  field("shape", entry.shape);
  field("verdict", entry.verdict);
  field.if_set("layout", entry.layout);
  field("hash", entry.hash);
  field("bitwise", entry.bitwise);
  field("tolerance", entry.tolerance);
  field("map", entry.map);
}

template <class Field>
void fields(Field& field, LocationEntry& entry) {
  field("elements", entry.elements);
  field("ranks", entry.ranks);
  field("rows", entry.rows);
  field("columns", entry.columns);
  field("text", entry.text);
  field.newer("observed", entry.observed);
}

template <class Field>
void fields(Field& field, ComparedEntry& entry) {
  fields(field, static_cast<TensorEntry&>(entry));
  field.if_set("actual_dtype", entry.actual_dtype);
  field.if_set("problem", entry.problem);
  field.if_set("actual_name", entry.actual_name);
  field("location", entry.location);
}

template <class Field>
void fields(Field& field, PowerEntry& entry) {
  field("shard", entry.shard);
  field("row", entry.row);
  field("element", entry.element);
}

template <class Field>
void fields(Field& field, SigmasEntry& entry) {
  field("rms_sigmas", entry.rms_sigmas);
  field("max_sigmas", entry.max_sigmas);
}

template <class Field>
void fields(Field& field, ErrorEntry& entry) {
  field("rms_sigmas", entry.rms_sigmas);
  field("max_sigmas", entry.max_sigmas);
  field.or_null("max_at", entry.max_at);
  field("slope", entry.slope);
  field("detects", entry.detects);
  field("detects_in", entry.detects_in);
  field("judged", entry.judged);
  field("proven", entry.proven);
  field("strict", entry.strict);
  field("location", entry.location);
}

template <class Field>
void fields(Field& field, SideErrors& entry) {
  field.or_null("unsharded", entry.unsharded);
  field.or_null("sharded", entry.sharded);
}

template <class Field>
void fields(Field& field, Suggestion& entry) {
  field("rtol", entry.rtol);
  field("atol", entry.atol);
  field("catches", entry.catches);
}

template <class Field>
void fields(Field& field, AdjustedEntry& entry) {
  field("what", entry.what);
  field("detail", entry.detail);
}

template <class Field>
void fields(Field& field, Missing& entry) {
  field("what", entry.what);
  field("remedy", entry.remedy);
}

template <class Field>
void fields(Field& field, JudgedEntry& entry) {
  fields(field, static_cast<TensorEntry&>(entry));
  field.if_set("sharded_dtype", entry.sharded_dtype);
  field("role", entry.role);
  field("layer", entry.layer);
  field.if_set("inherited", entry.inherited);
  field("error", entry.error);
  field.or_null("suggested", entry.suggested);
}

template <class Field>
void fields(Field& field, GemmEntry& entry) {
  field("pass", entry.pass);
  field("side", entry.side);
  field("m", entry.m);
  field("n", entry.n);
  field("k", entry.k);
  field("chosen", entry.chosen);
  field.if_set("layer", entry.layer);
  field.if_set("narrow_partials", entry.narrow_partials);
}

template <class Field>
void fields(Field& field, FileEntry& entry) {
  field("path", entry.path);
  field("hash", entry.hash);
}

template <class Field>
void fields(Field& field, LayerEntry& entry) {
  field("name", entry.name);
  field("kind", entry.kind);
  field("verdict", entry.verdict);
  field("inherited", entry.inherited);
  field("input_difference", entry.input_difference);
  field("output_difference", entry.output_difference);
}

template <class Field>
void fields(Field& field, JumpEntry& entry) {
  field.or_null("after", entry.after);
  field("before", entry.before);
  field("tensor", entry.tensor);
  field("pass", entry.pass);
  field("from", entry.from);
  field("to", entry.to);
  field("factor", entry.factor);
}

template <class Field>
void fields(Field& field, CountEntry& entry) {
  field("compared", entry.compared);
  field("total", entry.total);
}

template <class Field>
void fields(Field& field, CoverageEntry& entry) {
  field("modules", entry.modules);
  field("parameters", entry.parameters);
  field("gradients", entry.gradients);
  field("updates", entry.updates);
  field("sensitivity", entry.sensitivity);
}

template <class Field>
void fields(Field& field, FaultMap& entry) {
  field("axis", entry.axis);
  field("extent", entry.extent);
  field("labels", entry.labels);
  field("strips", entry.strips);
}

template <class Field>
void fields(Field& field, DepthPoint& entry) {
  field("tensor", entry.tensor);
  field("pass", entry.pass);
  field("twins", entry.twins);
  field("real", entry.real);
}

template <class Field>
void fields(Field& field, ErrorSource& entry) {
  field("module", entry.module);
  field("pass", entry.pass);
  field("share", entry.share);
}

template <class Field>
void fields(Field& field, RoundingAccount& entry) {
  field.or_null("first_different", entry.first_different);
  field("sources", entry.sources);
  field("measured_on", entry.measured_on);
  field("unsharded_error", entry.errors[0]);
  field("sharded_error", entry.errors[1]);
  field.or_null("more_accurate", entry.more_accurate);
  field("tolerances", entry.tolerances);
  field("all_noise", entry.all_noise);
}

template <class Field>
void fields(Field& field, LineEntry& entry) {
  field("kind", entry.kind);
  field.if_set("operator", entry.operator_name);
}

template <class Field>
void fields(Field& field, SourceEntry& entry) {
  field("side", entry.side);
  field("file", entry.file);
  field("line", entry.line);
  field("function", entry.function);
}

template <class Field>
void fields(Field& field, FaultPlace& entry) {
  field("module", entry.module);
  field.if_set("class", entry.class_name);
  field("tensor", entry.tensor);
  field("pass", entry.pass);
  field("step", entry.step);
  field("ranks", entry.ranks);
  field.if_set("rows", entry.rows);
  field.if_set("columns", entry.columns);
  field("difference", entry.difference);
  field("factor", entry.factor);
  field.if_set("observation", entry.observation);
  field.if_set("maps", entry.maps);
  field("line", entry.line);
}

template <class Field>
void fields(Field& field, EndResult& entry) {
  field("name", entry.name);
  field("kind", entry.kind);
  field("step", entry.step);
  field("verdict", entry.verdict);
  field("difference", entry.difference);
  field("limit", entry.limit);
}

template <class Field>
void fields(Field& field, LostTwin& entry) {
  field("side", entry.side);
  field("what", entry.what);
  field("modules", entry.modules);
  field.if_set("line", entry.line);
  field.if_set("reason", entry.reason);
}

template <class Field>
void fields(Field& field, PlainRunEntry& entry) {
  field("side", entry.side);
  field("tensors", entry.tensors);
  field("sensitivity", entry.sensitivity);
}

template <class Field>
void fields(Field& field, PairedWeights& entry) {
  field("name", entry.name);
  field("unsharded", entry.names[0]);
  field("sharded", entry.names[1]);
  field("how", entry.how);
  field.if_set("order", entry.order);
}

template <class Field>
void fields(Field& field, SharedTokens& entry) {
  field("shared", entry.shared);
  field("results", entry.results);
  field("only_unsharded", entry.own[0]);
  field("only_sharded", entry.own[1]);
}

template <class Field>
void fields(Field& field, OperatorShare& entry) {
  field("kind", entry.kind);
  field("share", entry.share);
}

template <class Field>
void fields(Field& field, RouterFlips::Flip& entry) {
  field("pass", entry.pass);
  field("row", entry.row);
  field("real", entry.real);
  field("twin", entry.twin);
}

template <class Field>
void fields(Field& field, RouterFlips& entry) {
  field("side", entry.side);
  field("module", entry.module);
  field("count", entry.count);
  field("first", entry.first);
}

template <class Field>
void fields(Field& field, LogProbabilityGap& entry) {
  field("tokens", entry.tokens);
  field("mean", entry.mean);
  field("largest", entry.largest);
  field("kl", entry.divergence);
  field("unsharded_error", entry.errors[0]);
  field("sharded_error", entry.errors[1]);
  field.or_null("nearer", entry.nearer);
  field("shares", entry.shares);
  field("flips", entry.flips);
}

template <class Field>
void fields(Field& field, StepEntry& entry) {
  field("twins", entry.twins);
  field("steps", entry.steps);
  field.or_null("fault", entry.fault);
  field("results", entry.results);
  field("lost_twins", entry.lost_twins);
  field("near_ties", entry.near_ties);
  field.if_set("depth", entry.depth);
  field("rounding", entry.rounding);
  field.if_set("plain_runs", entry.plain_runs);
  field.if_set("algos_command", entry.algos_command);
  field.if_set("mapping", entry.mapping);
  field("tokens", entry.tokens);
  field("log_probabilities", entry.log_probabilities);
}

template <class Field>
void fields(Field& field, TrialsEntry& entry) {
  field("count", entry.count);
  field("bits_differ", entry.bits_differ);
  field("failed", entry.failed);
  field("faulty", entry.faulty);
  field("failed_by_rounding", entry.failed_by_rounding);
  field("rate", entry.rate);
  field("interval", entry.interval);
  field.or_null("failing_seed", entry.failing_seed);
  field("reported_seed", entry.reported_seed);
  field("failed_by_tensor", entry.failed_by_tensor);
}

template <class Field>
void fields(Field& field, RemedyEntry& entry) {
  field("flags", entry.flags);
  field("settings", entry.settings);
  field("equal", entry.equal);
  field("all", entry.all);
}

template <class Field>
void fields(Field& field, ShrunkEntry& entry) {
  field("from", entry.from);
  field("runs", entry.runs);
  field("command", entry.command);
}

template <class Field>
void fields(Field& field, JudgedBody& entry) {
  field("tensors", entry.tensors);
  field("one_side", entry.one_side);
  field("layers", entry.layers);
  if (entry.layers) {
    field.or_null("first_different", entry.first_different);
    field.or_null("first_faulty", entry.first_faulty);
  }
  field("jump", entry.jump);
  field.if_set("gemms", entry.gemms);
  field.if_set("shared_inaccuracies", entry.shared_inaccuracies);
  field("coverage", entry.coverage);
  field("step", entry.step);
  field("source", entry.source);
  field("inject_changed_bits", entry.inject_changed_bits);
  field("trials", entry.trials);
  field("remedies", entry.remedies);
  field("shrunk", entry.shrunk);
}

template <class Field>
void fields(Field& field, NotRunBody& entry) {
  field("message", entry.message);
  field("tensors", entry.tensors);
}

template <class Field>
void fields(Field& field, NormsEntry& entry) {
  field("ratio", entry.ratio);
  field("rounding_limit", entry.rounding_limit);
  field("candidates", entry.candidates);
}

template <class Field>
void fields(Field& field, NormsBody& entry) {
  field("norms", entry.norms);
}

template <class Field>
void fields(Field& field, ComparedBody& entry) {
  field("tensors", entry.tensors);
  field("only_expected", entry.only_expected);
  field("only_actual", entry.only_actual);
  field("unmatched", entry.unmatched);
  field.if_set("expected_format", entry.expected_format);
  field.if_set("actual_format", entry.actual_format);
}

template <class Field>
void fields(Field& field, ClassEntry& entry) {
  field("hash", entry.hash);
  field("verdict", entry.verdict);
  field("rms_sigmas", entry.rms_sigmas);
  field.or_null("best_us", entry.best_us);
  field("algorithms", entry.algorithms);
  field("narrow_partials", entry.narrow_partials);
  field("problems", entry.problems);
  field.if_set("schedule", entry.schedule);
}

template <class Field>
void fields(Field& field, FailureEntry& entry) {
  field.or_null("algorithm", entry.algorithm);
  field("reason", entry.reason);
}

template <class Field>
void fields(Field& field, StudiedGemm& entry) {
  fields(field, static_cast<GemmEntry&>(entry));
  field.or_null("heuristic", entry.heuristic);
  field("classes", entry.classes);
  field("cut_off", entry.cut_off);
  field.newer("refused", entry.refused);
  field.newer("failed", entry.failed);
}

template <class Field>
void fields(Field& field, AnswerEntry& entry) {
  field("pass", entry.pass);
  field("split_sum", entry.split_sum);
  field("same_class", entry.same_class);
  field("compared", entry.compared);
  field.or_null("algo", entry.algo);
  field.or_null("cost", entry.cost);
  field.or_null("nearby", entry.nearby);
  field("text", entry.text);
  field.if_set("layers", entry.layers);
  field.if_set("shapes", entry.shapes);
}

template <class Field>
void fields(Field& field, AlgorithmsBody& entry) {
  field("exhaustive", entry.exhaustive);
  field("gemms", entry.gemms);
  field("answers", entry.answers);
}

template <class Field>
void fields(Field& field, LoggedEntry& entry) {
  fields(field, static_cast<GemmEntry&>(entry));
  field("problem", entry.problem);
  field("dtype", entry.dtype);
  field.newer("settings", entry.settings);
  field("calls", entry.calls);
  field.if_set("schedule", entry.schedule);
  field.if_set("command", entry.command);
}

template <class Field>
void fields(Field& field, LogChange& entry) {
  field("problem", entry.problem);
  field.newer("what", entry.what);
  field("first", entry.first);
  field("second", entry.second);
}

template <class Field>
void fields(Field& field, LogBody& entry) {
  field("logs", entry.logs);
  field.if_set("gemms", entry.gemms);
  field("compared", entry.compared);
  field("changed", entry.changed);
}

template <class Field>
void fields(Field& field, AxisCounts& entry) {
  field("axis", entry.axis);
  field("value", entry.value);
  field("counts", entry.counts);
}

template <class Field>
void fields(Field& field, ListedCase& entry) {
  field("point", entry.point);
  field("verdict", entry.verdict);
  field("cause", entry.cause);
  field("tolerance", entry.tolerance);
}

template <class Field>
void fields(Field& field, GridEntry& entry) {
  field("row_axis", entry.row_axis);
  field("column_axis", entry.column_axis);
  field("columns", entry.columns);
  field("cells", entry.cells);
}

template <class Field>
void fields(Field& field, SweepBody& entry) {
  field("cases", entry.cases);
  field("counts", entry.counts);
  field("by_axis", entry.by_axis);
  field("listed", entry.listed);
  field("grid", entry.grid);
}

template <class Field>
void fields(Field& field, CaseChange& entry) {
  field("case", entry.name);
  field("tensors", entry.tensors);
  field("groups", entry.groups);
  field("verdicts", entry.verdicts);
  field("verdict_changed", entry.verdict_changed);
}

template <class Field>
void fields(Field& field, DiffBody& entry) {
  field("sources", entry.sources);
  field("compared", entry.compared);
  field("bits_changed", entry.bits_changed);
  field("verdicts_changed", entry.verdicts_changed);
  field("changes", entry.changes);
  field("agree", entry.agree);
  field("environments", entry.environments);
  field("outliers", entry.outliers);
}

template <class Field>
void fields(Field& field, ReplayedResult& entry) {
  field("name", entry.name);
  field("unsharded", entry.unsharded);
  field("sharded", entry.sharded);
}

template <class Field>
void fields(Field& field, ReplayBody& entry) {
  field("replayed", entry.replayed);
  field("verdicts", entry.verdicts);
  field("environments", entry.environments);
}

template <class Field>
void fields(Field& field, CheckEntry& entry) {
  field("name", entry.name);
  field("status", entry.status);
  field("detail", entry.detail);
}

template <class Field>
void fields(Field& field, VectorsEntry& entry) {
  field("files", entry.files);
  field("cases", entry.cases);
  field("matched", entry.matched);
}

template <class Field>
void fields(Field& field, DoctorBody& entry) {
  field("checks", entry.checks);
  field.if_set("capabilities", entry.capabilities);
  field("vectors", entry.vectors);
}

template <class Field>
void fields(Field& /*field*/, std::monostate& /*entry*/) {}

template <class Field>
void fields(Field& field, Report& report) {
  int schema = kSchemaVersion;
  field("schema", schema);
  field("command", report.command);
  field("argv", report.argv);
  field("config", report.config);
  field("environment", report.environment);
  field.if_set("problem", report.problem);
  field("simulated", report.simulated);
  field.if_set("files", report.files);
  field("verdict", report.verdict);
  field("status", report.status);
  field.newer("causes", report.causes);
  std::visit([&](auto& body) { fields(field, body); }, report.body);
  field.if_set("missing", report.missing);
  field.if_set("adjusted", report.adjusted);
  field.newer("notes", report.notes);
  field("case", report.number);
  field("point", report.point);
}

namespace {

// Schema 1 has no field for the kind of report.
Report::Body empty_body_for(const Json& json) {
  const std::string command = json.at("command");
  if (json.contains("message")) return NotRunBody{};
  if (json.contains("norms")) return NormsBody{};
  if (json.contains("logs")) return LogBody{};
  if (command == "run" || command == "check") return JudgedBody{};
  if (command == "compare") return ComparedBody{};
  if (command == "algos") return AlgorithmsBody{};
  if (command == "sweep") return SweepBody{};
  if (command == "diff") return DiffBody{};
  if (command == "replay") return ReplayBody{};
  if (command == "doctor") return DoctorBody{};
  throw InputError("'{}' is not a command that writes reports", command);
}

}  // namespace

Json report_json(Report report) { return to_json_value(report); }

Report report_from(const Json& json, const std::string& source) {
  const bool is_report = json.is_object() && json.value("schema", Json()).is_number_integer() &&
                         json.value("command", Json()).is_string() &&
                         json.value("verdict", Json()).is_string() &&
                         json.value("config", Json()).is_object();
  if (!is_report)
    throw InputError("{} is not a shardiff report. Write one with --json FILE", source);
  if (json["schema"] > kSchemaVersion) {
    throw InputError("{} has schema {}, and this shardiff reads up to {}. Use a newer one", source,
                     json_text(json["schema"]), kSchemaVersion);
  }
  const auto damaged = [&](const std::exception& error) {
    return InputError("{} lacks a field, or has one of the wrong type: {}", source, error.what());
  };
  try {
    Report report{.body = empty_body_for(json)};
    from_json_value(json, report);
    return report;
  } catch (const InputError& error) {
    throw damaged(error);
  } catch (const Json::exception& error) {
    throw damaged(error);
  }
}

}  // namespace shardiff

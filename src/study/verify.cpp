// Which runs `verify` makes, and in which order.
#include "shardiff/study/verify.hpp"

#include <fcntl.h>
#include <sys/file.h>

#include <cmath>

#include "script_runs.hpp"
#include "shardiff/io/output_file.hpp"
#include "shardiff/io/tensor_file.hpp"
#include "shardiff/numeric/error.hpp"
#include "shardiff/trace/limits.hpp"

namespace shardiff {
namespace {

using std::filesystem::path;

// The number that backward() was first called on, or NaN.
double first_loss(const Json& manifest) {
  const Json& losses = manifest.at("step").at("losses");
  return losses.empty() ? NAN : losses.front().at("twin").get<double>();
}

bool is_same_loss(double a, double b) { return std::abs(a - b) <= kSameSetting * std::abs(a); }

class Verification {
 public:
  explicit Verification(const VerifyPlan& plan) : plan_(plan), runs_(plan) {}

  [[nodiscard]] std::optional<Missing> record() const {
    auto missing = capture_both();
    if (!plan_.allows_eager) run_plainly(!missing);
    return missing;
  }

 private:
  [[nodiscard]] std::optional<Missing> capture_both() const {
    if (plan_.reference_skip) {
      runs_.require(kReferenceRun,
                    runs_.run(given_reference(), {kReferenceRun, *plan_.reference_skip}));
      runs_.require(kCandidateRun, runs_.run({plan_.command}, {kCandidateRun, plan_.skip}));
      return std::nullopt;
    }
    const auto missing = lead_and_follow(false);
    return !missing && has_unfollowed_reader() ? lead_and_follow(true) : missing;
  }

  // A capture has probes where it changed the program. Compiling takes long, so a fault comes
  // first.
  void run_plainly(bool has_reference) const {
    const auto has_probes = [&](std::string_view run) {
      return std::ranges::any_of(captures_in(plan_.folder_of(run)), [](const auto& file) {
        const Json step = manifest_in(file.first).at("step");
        return step.contains("probes") && !step["probes"].at("entries").empty();
      });
    };
    const bool is_candidates = has_probes(kCandidateRun);
    if (!is_candidates && !(has_reference && plan_.reference && has_probes(kReferenceRun))) return;
    if (has_reference && plan_.judge().fault) return;
    const RunRole role{.name = is_candidates ? kCandidateRun : kReferenceRun, .is_plain = true};
    const RunResult result =
        runs_.run(is_candidates ? Invocation{plan_.command} : given_reference(), role);
    if (result.ranks > 0) return;
    runs_.show_failure(role.folder(), result);
    tell_user("the plain run " + result.failure);
  }

  [[nodiscard]] std::optional<Missing> lead_and_follow(bool follows_readers) const {
    RunRole role{.name = kCandidateRun,
                 .skip = plan_.skip,
                 .leads = true,
                 .follows_readers = follows_readers};
    const RunResult candidate = runs_.run({plan_.command}, role);
    runs_.require(kCandidateRun, candidate);
    const bool is_repeated = !plan_.reference && candidate.ranks == 1;
    const auto reference =
        plan_.reference || is_repeated ? given_reference() : candidate.in_one_process;
    if (!reference)
      return Missing{"The script starts its own ranks, so it is not known how to run it on one",
                     "Give that command with --reference, as in 'python train.py --devices 1'."};
    role = {kReferenceRun, plan_.skip, false, candidate.ranks, false, is_repeated, follows_readers};
    RunResult result = runs_.run(*reference, role);
    if (result.ranks == 0 && result.has_joined) {
      role.in_turn = true;
      result = runs_.run(*reference, role);
    }
    if (follows_readers && (result.ranks == 0 || lacks_their_data())) {
      remove_captures(plan_.folder_of(kReferenceRun));
      return Missing{fmt::format("The batches that are made at {} differ between the runs, and one "
                                 "process could not take those of the ranks",
                                 candidate.data_line),
                     "Give a --reference whose batch is that of all ranks together."};
    }
    if (plan_.reference || is_repeated) runs_.require(kReferenceRun, result);
    if (result.ranks > 0 && has_loss_that_grows(*reference, role))
      return Missing{
          "The loss is no mean over the samples that it is given, so one process cannot "
          "simply take the batches of all ranks as one",
          "Give a --reference whose own batch size is that of all ranks together."};
    if (result.ranks > 0) return std::nullopt;
    runs_.show_failure(kReferenceRun, result);
    return Missing{"With the same arguments in one process, the script " + result.failure,
                   "Give a command that runs unsharded with --reference, as in 'python train.py "
                   "--tp 1'."};
  }

  [[nodiscard]] Invocation given_reference() const {
    return {plan_.reference ? Strings{"/bin/sh", "-c", *plan_.reference} : plan_.command};
  }

  [[nodiscard]] Json manifest_of(std::string_view run) const {
    return manifest_in(rank_file(plan_.folder_of(run), 0));
  }

  // A reader that gave both runs the same first batch should go on to do so by itself.
  [[nodiscard]] bool has_unfollowed_reader() const {
    const auto took_samples = [](const Json& each) { return each.at("what") == "samples"; };
    const Json reference = manifest_of(kReferenceRun);
    return reference.at("world") < manifest_of(kCandidateRun).at("world") &&
           std::ranges::none_of(reference.at("launch").at("adjusted"), took_samples) &&
           lacks_their_data();
  }

  [[nodiscard]] bool lacks_their_data() const {
    return std::ranges::any_of(plan_.judge().gaps, [](const gap::Any& each) {
      const auto* found = std::get_if<gap::NotFollowed>(&each);
      return found != nullptr && found->step == 1;
    });
  }

  // A loss that divides by a flag's batch size grows with the batch that the reference was given.
  // One that the ranks divide by their number looks the same, until it is run on rank 0's batch.
  [[nodiscard]] bool has_loss_that_grows(const Invocation& reference, RunRole role) const {
    const Json whole = manifest_of(kReferenceRun);
    const double times = whole.value("launch", Json::object()).value("enlarged", 1.0);
    if (times < 2) return false;
    double mean = 0;
    for (const auto& [file, world] : captures_in(plan_.folder_of(kCandidateRun)))
      mean += first_loss(manifest_in(file)) / static_cast<double>(world);
    if (!is_same_loss(first_loss(whole), times * mean)) return false;
    const auto fault = plan_.judge().fault;
    if (!fault || !is_same_loss(fault->factor.value_or(0), 1 / times)) return false;
    const path folder = plan_.folder_of(kReferenceRun);
    std::filesystem::rename(rank_file(folder, 0), runs_.work() / "whole");
    role.in_turn = true;
    const bool grows = runs_.run(reference, role).ranks > 0 &&
                       is_same_loss(first_loss(manifest_of(kReferenceRun)),
                                    first_loss(manifest_of(kCandidateRun)));
    remove_captures(folder);
    if (!grows) std::filesystem::rename(runs_.work() / "whole", rank_file(folder, 0));
    return grows;
  }

  const VerifyPlan& plan_;
  ScriptRuns runs_;
};

}  // namespace

std::string VerifyPlan::folder_of(std::string_view run) const { return path(folder) / run; }

std::optional<Missing> record_both(const VerifyPlan& plan) {
  make_folder(plan.folder);
  // It lasts as long as this process. Some cluster file systems have no locks.
  const int lock = open(plan.folder.c_str(), O_RDONLY | O_CLOEXEC);
  if (flock(lock, LOCK_EX | LOCK_NB) != 0 && errno == EWOULDBLOCK)
    throw InputError("another verify is using {}. Give each its own --dir", plan.folder);
  for (const auto run : {kCandidateRun, kReferenceRun}) {
    make_folder(plan.folder_of(run));
    remove_captures(plan.folder_of(run));
  }
  tell_user(plan.folder +
            " will hold your weights and samples. The script runs its first steps at least twice, "
            "and writes whatever it would in them.");
  const DeferredSignals signals;
  return Verification(plan).record();
}

}  // namespace shardiff

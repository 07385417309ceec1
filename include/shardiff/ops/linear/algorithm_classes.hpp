#pragma once

#include <cmath>

#include "shardiff/backend/backend.hpp"
#include "shardiff/judge/judgement.hpp"

namespace shardiff {

// Algorithms that give the same bits.
struct AlgorithmClass {
  std::string hash;
  std::vector<Algorithm> algorithms;  // the fastest first
  std::optional<double> best_us;
  Verdict verdict = Verdict::rounding;
  double rms_sigmas = 0;
  Index unjudged = 0;  // elements whose operands are not finite
  Strings problems;
  std::string simulated_as;              // the simulator's schedule with the same bits, for a GPU
  std::vector<std::string> part_hashes;  // of the parts of the result that other shapes compute too

  [[nodiscard]] bool contains(const std::string& name) const;
};

struct FailedAlgorithm {
  std::string name;  // empty if no one algorithm is to blame
  std::string reason;
};

struct GemmStudy {
  Pass pass;
  std::string side;
  Index m;
  Index n;
  Index k;
  std::string chosen;
  std::string heuristic;
  std::vector<AlgorithmClass> classes;
  Strings cut_off;
  Index refused = 0;  // algorithms that passed their check, and would not start
  std::vector<FailedAlgorithm> failed{};

  // Null if the chosen one did not run.
  [[nodiscard]] const Algorithm* chosen_algorithm() const;
  [[nodiscard]] const AlgorithmClass* chosen_class() const;
};

// Whether one pass gives the same bits for the full shape and the shards, and how to make it.
struct PassAnswer {
  Pass pass;
  bool split_sum = false;
  bool same_class = false;
  bool compared = true;        // false if a default algorithm did not run
  std::string algo;            // an --algo with which the bits were seen to be equal
  std::optional<double> cost;  // the shards' time with it, over their time without
  std::string nearby;          // flags of a nearby shape whose default algorithms agree
  std::string text;
};

struct AlgorithmStudy {
  Verdict verdict = Verdict::identical;
  std::vector<GemmStudy> gemms;
  std::vector<PassAnswer> answers;
  std::vector<Missing> missing;
  Strings notes;
};

struct ClassSearch {
  bool exhaustive = false;
  double seconds = HUGE_VAL;    // after which only the default and the heuristic's choice are run
  std::vector<Region> parts{};  // to hash
};

// Runs every algorithm on `ordinary`, whose error is judged, and on a twin whose terms cancel,
// where two orders of addition cannot round to the same bits by luck.
[[nodiscard]] GemmStudy classify_algorithms(Backend& backend, const Gemm& ordinary,
                                            const Gemm& cancelling, const ClassSearch& search);

// The twin: its second half of k repeats the first, with one operand negated.
[[nodiscard]] Gemm cancelling_twin(const Gemm& gemm);

}  // namespace shardiff

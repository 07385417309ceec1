#pragma once

#include "shardiff/trace/step_judgement.hpp"

// In a causal model, a token's results depend only on its context: itself and the tokens before it.
// So two runs can be compared wherever they had the same context, however they batched it.
namespace shardiff {

class Contexts {
 public:
  Contexts(const StepGraph& reference, const StepGraph& candidate);

  // Whether both had tokens, and what follows a token is known to leave its results alone.
  [[nodiscard]] bool can_align() const;
  // Whether a side went on with a sequence in a later pass, or returned only its last token.
  [[nodiscard]] bool is_generating() const { return is_generating_; }

  // Sets the contexts of one side's rows. These must be the graphs that it was made with.
  void label(StepGraph& graph, std::size_t side) const;
  // Once the sides' tensors have the same names: leaves out the rows that only one of them has.
  [[nodiscard]] SharedTokens keep_shared_rows(StepGraph& reference, StepGraph& candidate) const;

 private:
  struct Context {
    Index parent;
    Index length;
    std::array<bool, 2> is_fed{};
    std::array<bool, 2> reads_cache{};  // an earlier pass had the tokens before its run
    std::array<bool, 2> ends_run{};
    std::array<bool, 2> ends_chunk{};  // and a run of several tokens goes on from it
  };
  // Tokens of one sequence that one pass has side by side.
  struct Run {
    std::vector<Index> rows;
    std::optional<Index> position;  // of the first
  };
  struct Pass {
    Shape shape;
    std::vector<Index> tokens;
    std::vector<Run> runs{};
    std::vector<Index> contexts{};  // of each token, and -1 for padding
  };
  struct OpenEnd {
    Index context;
    std::size_t run;  // its place in its pass
  };
  class RankReader;

  [[nodiscard]] bool is_shared(Index context) const;
  // Whether that side went on from a shared prompt, and only with tokens of its own.
  [[nodiscard]] bool lacks_decoded(std::size_t side) const;
  [[nodiscard]] std::vector<Index> contexts_of(const StepValue& value, const Pass& pass,
                                               std::size_t side) const;

  std::vector<Context> contexts_{{-1, 0}};             // the first is the empty one
  std::map<std::pair<Index, Index>, Index> children_;  // by a context and the next token
  std::multimap<Index, Index> by_token_;               // of the side that is read first
  std::array<std::vector<Pass>, 2> passes_;
  std::array<std::map<Index, std::size_t>, 2> pass_of_call_;
  std::array<std::set<Index>, 2> assumed_;  // prefixes that a run went on from, unseen
  bool is_causal_ = false;
  bool is_generating_ = false;
};

}  // namespace shardiff

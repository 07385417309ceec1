#pragma once

#include "shardiff/judge/judgement.hpp"

// The code between captured layers has no reference. Only the growth of differences shows its
// faults.
namespace shardiff {

// Finds an activation that differs far more than anything that was computed before it, and notes
// one that grows too little to prove a fault.
void find_jump(Judgement& judgement);

}  // namespace shardiff

#pragma once

namespace shardiff {

// Sets up signals and the allocator. Call it first.
void prepare_process();

}  // namespace shardiff

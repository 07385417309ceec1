#pragma once

// Python files that the build embeds. Each is ended by a zero byte.
extern "C" const char shardiff_capture_script[];  // the package, as one file
extern "C" const char shardiff_sitecustomize[];

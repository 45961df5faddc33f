// A model takes many pieces, and has all their ids ready after `finish`.
#pragma once

#include <stdexcept>

#include "steps/step.h"

namespace raytok {

// There is more text between two safe cuts than positions of 32 bits can count.
struct TooLong : std::runtime_error {
  TooLong() : std::runtime_error("the text goes on too long with no place to cut it") {}
};

// The ids of one piece.
struct Run {
  u32 first;
  u32 count;
};

// A piece always lies in a `Buffer`, so a model may read a little past its end.
class Model : public Sink {
 public:
  void take_id(u32 id) final {
    has_given_up |= id == kUnfinished;
    *open_run(1) = id;
    close_run(ids.end() + 1);
  }

  virtual void finish() {}

  Buffer<u32> ids;
  Buffer<Run> runs;
  bool has_given_up = false;

 protected:
  u32* open_run(size_t most_ids) {
    if (ids.size() + most_ids > INT32_MAX) throw TooLong();
    return ids.room(most_ids);
  }

  void close_run(const u32* end) {
    runs.push({static_cast<u32>(ids.size()), static_cast<u32>(end - ids.end())});
    ids.set_end(end);
  }
};

}  // namespace raytok

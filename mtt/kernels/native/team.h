// Shares one job between threads, without knowing what runs them.
#pragma once

#include "tiles.h"

namespace mtt {

// run(body) calls body(part) for each part, in any order.
template <class Run>
struct Team {
  Index parts;
  Run run;

  // Calls body(part, i) for i = 0, step, 2 step, ... below count. Each part takes a run of them.
  template <class Body>
  void for_each(Index count, Index step, Body body) const {
    const Index items = (count + step - 1) / step;
    run([&](Index part) {
      const Index end = items * (part + 1) / parts;
      for (Index i = items * part / parts; i < end; ++i) body(part, i * step);
    });
  }
};
template <class Run>
Team(Index, Run) -> Team<Run>;

}  // namespace mtt

#pragma once

namespace pliant::cpu {

/// From now on, a thread's draws from the default CPU generator go to its journal, if it has one.
void journal_draws();

}  // namespace pliant::cpu

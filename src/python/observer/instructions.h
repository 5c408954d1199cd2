// What the observer does before and after each instruction of the program.
#pragma once

#include "python/observer/observer.h"

namespace pliant::python {

/// Guards what the instruction will read, notes what it will write, and changes its operands where
/// it would otherwise run something unobserved.
void begin_instruction(Observer& observer, Activation& active, const Instruction& instruction);

/// Puts stand-ins in place of what the frame's last instruction has given.
void finish_instruction(Observer& observer, Activation& active);

}  // namespace pliant::python

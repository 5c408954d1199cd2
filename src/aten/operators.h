// What the dispatcher says of an operator, and the tensors among its boxed arguments.
#pragma once

#include "aten/torch.h"

namespace pliant::aten {

/// Whether an operator is neither torch's own nor pliant's.
bool is_custom(const c10::OperatorHandle& op);
/// Whether it returns a view of an argument.
bool is_view_op(const c10::OperatorHandle& op);
/// Whether torch defines it only in terms of other operators.
bool decomposes(const c10::OperatorHandle& op);
/// Whether it is one of torch's functional collectives, or the wait for one.
bool is_collective(const c10::OperatorHandle& op);

/// Whether an operator's schema says that it writes this argument.
bool is_written(const c10::Argument& argument);

/// Calls `visit` on each defined tensor in a value, which may be a list.
void for_each_tensor(const c10::IValue& value, const std::function<void(const at::Tensor&)>& visit);
Tensors tensors_in(c10::ArrayRef<c10::IValue> values);
/// Replaces each of them.
c10::IValue map_tensors(const c10::IValue& value,
                        const std::function<at::Tensor(const at::Tensor&)>& change);

/// The first line of an exception's message.
std::string summary_of(const std::exception& error);

/// A result with torch's lazy conjugation or negation carried out, unless it is a view.
at::Tensor resolved(const at::Tensor& result);

}  // namespace pliant::aten

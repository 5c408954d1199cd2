// What instructions do, in each version of the interpreter.

#include "python/cpython/cpython.h"

#include <opcode.h>

namespace pliant::python {

namespace {

/// Of the instruction that is this many code units from the start.
int argument_at(const uint8_t* at, int position) {
  int argument = at[1];
  for (ptrdiff_t back = 1; back <= position && at[-2 * back] == EXTENDED_ARG; ++back)
    argument |= at[1 - 2 * back] << (8 * back);
  return argument;
}

}  // namespace

bool Frame::drops_result() const {
  const object bytecode = steal(PyCode_GetCode(code()));
  const uint8_t* at =
      reinterpret_cast<const uint8_t*>(PyBytes_AS_STRING(bytecode.ptr())) + offset();
#if PY_MINOR_VERSION >= 13
  const bool is_call = at[0] == CALL || at[0] == CALL_KW;
#else
  const bool is_call = at[0] == CALL;
#endif
  for (at += 2; is_call && at[0] == CACHE;) at += 2;
  return is_call && at[0] == POP_TOP;
}

Instruction Frame::decode(const char* bytecode) const {
  using enum Instruction::Action;
  const auto* const first = reinterpret_cast<const uint8_t*>(bytecode);
  const uint8_t* at = first + offset();
#if PY_MINOR_VERSION == 11
  while (at[0] == EXTENDED_ARG) at += 2;  // the instruction after it has no event of its own
#endif
  const int argument = argument_at(at, static_cast<int>(at - first) / 2);

  const auto named = [&](Instruction::Action action, int index, bool deletes = false) {
    return Instruction{
        .action = action, .deletes = deletes, .name = PyTuple_GET_ITEM(code()->co_names, index)};
  };
  const auto on_cell = [&](Instruction::Action action) {
    return Instruction{.action = action,
                       .deletes = at[0] == DELETE_DEREF,
                       .first = argument,
                       .name = PyTuple_GET_ITEM(code()->co_localsplusnames, argument)};
  };
  const auto on_top = [](Instruction::Action action, int count = 0) {
    return Instruction{.action = action, .count = count};
  };
  switch (at[0]) {
    case LOAD_GLOBAL: return named(LoadGlobal, argument >> 1);
    case STORE_GLOBAL:
    case DELETE_GLOBAL: return named(StoreGlobal, argument, at[0] == DELETE_GLOBAL);
    case LOAD_DEREF: return on_cell(LoadCell);
    case STORE_DEREF:
    case DELETE_DEREF: return on_cell(StoreCell);
    case IMPORT_FROM: return named(LoadAttribute, argument);
    case STORE_ATTR:
    case DELETE_ATTR: return named(StoreAttribute, argument, at[0] == DELETE_ATTR);
    case BINARY_SUBSCR: return on_top(LoadItem);
    case STORE_SUBSCR:
    case DELETE_SUBSCR: return {.action = StoreItem, .deletes = at[0] == DELETE_SUBSCR};
    case IMPORT_NAME: return named(Import, argument);
    case RESUME:
    case JUMP_BACKWARD: return on_top(Poll);
    case BINARY_OP:
      if (argument == NB_REMAINDER || argument == NB_INPLACE_REMAINDER) return on_top(Modulo, 2);
      return on_top(argument == NB_ADD || argument == NB_INPLACE_ADD ? Add : Operate, 2);
    case UNARY_NEGATIVE:
    case UNARY_INVERT: return on_top(Operate, 1);
    case COMPARE_OP: return on_top(Compare);
    case IS_OP: return on_top(Identity);
    case CONTAINS_OP: return on_top(Contains);
    case UNARY_NOT: return on_top(Test);
    case GET_ITER:
    case GET_YIELD_FROM_ITER:
    case GET_LEN:
    case UNPACK_SEQUENCE:
    case UNPACK_EX:
    case LIST_EXTEND:
    case DICT_UPDATE:
    case DICT_MERGE: return on_top(Iterate);
    case BEFORE_WITH: return on_top(Enter);
    case MATCH_CLASS: return on_top(MatchClass, argument);
    case MATCH_KEYS: return on_top(Operate, 2);
    case FOR_ITER: return on_top(Advance, 0);
    case SEND: return on_top(Advance, 1);
    case SET_ADD:
    case SET_UPDATE: return on_top(Inspect, 1);
    case BUILD_SET: return on_top(Inspect, argument);
    case MAP_ADD: return {.action = Inspect, .count = 1, .first = 1};
    case BUILD_MAP: return {.action = Inspect, .count = argument, .first = 1, .stride = 2};
    case BUILD_STRING: return on_top(Join, argument);
    case MAKE_FUNCTION: return on_top(MakeFunction);
    case RAISE_VARARGS: return on_top(Raise);
    case RETURN_VALUE:
      return on_top(Return);

      // clang-format off
#if PY_MINOR_VERSION == 11
    case LOAD_ATTR: case LOAD_METHOD: return named(LoadAttribute, argument);
    case UNARY_POSITIVE: return on_top(Operate, 1);
    case JUMP_IF_FALSE_OR_POP: case JUMP_IF_TRUE_OR_POP:
    case POP_JUMP_FORWARD_IF_FALSE: case POP_JUMP_FORWARD_IF_TRUE:
    case POP_JUMP_BACKWARD_IF_FALSE: case POP_JUMP_BACKWARD_IF_TRUE: return on_top(Test);
    case PRECALL: case LIST_TO_TUPLE:
    case POP_JUMP_FORWARD_IF_NONE: case POP_JUMP_FORWARD_IF_NOT_NONE: return {};
    case POP_JUMP_BACKWARD_IF_NONE: case POP_JUMP_BACKWARD_IF_NOT_NONE: return on_top(Poll);
#else
    case LOAD_ATTR: return named(LoadAttribute, argument >> 1);
    case LOAD_SUPER_ATTR: return named(LoadInherited, argument >> 2);
    case BINARY_SLICE: case STORE_SLICE: return on_top(Slice);
    case POP_JUMP_IF_FALSE: case POP_JUMP_IF_TRUE: return on_top(Test);
    case CALL_INTRINSIC_1:  // 3 handles StopIteration, 5 is unary plus, and 6 makes a tuple
      return argument == 5 ? on_top(Operate, 1) : on_top(argument == 3 || argument == 6 ? Harmless : Unsupported, at[0]);
    case POP_JUMP_IF_NONE: case POP_JUMP_IF_NOT_NONE: case RETURN_CONST: case EXTENDED_ARG:
    case LOAD_FAST_CHECK: case LOAD_FAST_AND_CLEAR: case END_FOR: case END_SEND: case CLEANUP_THROW: return {};
#endif
#if PY_MINOR_VERSION <= 12
    case FORMAT_VALUE: return {.action = Format, .count = (argument & 4) != 0 ? 2 : 1, .first = argument & 3};
    case CALL: return on_top(Call, peek(argument + 1) ? argument + 1 : argument);
    case CALL_FUNCTION_EX: return on_top(CallUnpacking, 1 + (argument & 1));
    case KW_NAMES: case LOAD_CLOSURE:
#else
    case CONVERT_VALUE: return {.action = Format, .count = 1, .first = argument};
    case FORMAT_SIMPLE: return on_top(Format, 1);
    case FORMAT_WITH_SPEC: return on_top(Format, 2);
    case TO_BOOL: return on_top(Test);
    case CALL: return on_top(Call, argument + 1);
    case CALL_KW: return on_top(Call, argument + 2);
    case CALL_FUNCTION_EX: return {.action = CallUnpacking, .count = 1 + (argument & 1), .first = 1};
    case SET_FUNCTION_ATTRIBUTE:
    case LOAD_FAST_LOAD_FAST: case STORE_FAST_LOAD_FAST: case STORE_FAST_STORE_FAST:
#endif
    case NOP: case POP_TOP: case PUSH_NULL: case COPY: case SWAP:
    case LOAD_CONST: case LOAD_FAST: case STORE_FAST: case DELETE_FAST: case LOAD_ASSERTION_ERROR:
    case MAKE_CELL: case COPY_FREE_VARS:
    case BUILD_TUPLE: case BUILD_LIST: case BUILD_CONST_KEY_MAP: case BUILD_SLICE:
    case LIST_APPEND: case MATCH_MAPPING: case MATCH_SEQUENCE:
    case JUMP_FORWARD: case JUMP_BACKWARD_NO_INTERRUPT:
    case RETURN_GENERATOR: case YIELD_VALUE:
    case PUSH_EXC_INFO: case POP_EXCEPT: case CHECK_EXC_MATCH: case RERAISE: case WITH_EXCEPT_START:
      return {};
    // clang-format on
    default: return on_top(Unsupported, at[0]);
  }
}

#if PY_MINOR_VERSION >= 12
std::vector<int> stack_depths(PyCodeObject* code) {
  const object bytecode = steal(PyCode_GetCode(code));
  const auto* units = reinterpret_cast<const uint8_t(*)[2]>(PyBytes_AS_STRING(bytecode.ptr()));
  std::vector<int> depths(PyBytes_GET_SIZE(bytecode.ptr()) / 2, -1);
  std::vector<std::pair<int, int>> pending = {{0, 0}};

  // Each handler has a start, a length, a target, and a depth with a flag for one more value.
  const std::string_view table = py::reinterpret_borrow<py::bytes>(code->co_exceptiontable);
  for (size_t i = 0; i < table.size();) {
    std::array<int, 4> fields{};
    for (int& field : fields) {
      for (bool goes_on = true; goes_on; goes_on = (table[i++] & 64) != 0)
        field = field << 6 | (table[i] & 63);
    }
    pending.emplace_back(fields[2], fields[3] / 2 + fields[3] % 2 + 1);
  }

  while (!pending.empty()) {
    const auto [at, depth] = pending.back();
    pending.pop_back();
    if (at >= std::ssize(depths) || std::exchange(depths[at], depth) >= 0) continue;
    const int opcode = units[at][0];
    const int argument = argument_at(units[at], at);
    int next = at + 1;
    while (next < std::ssize(depths) && units[next][0] == CACHE) ++next;
    const auto go = [&, depth = depth](int target, bool jumps) {
      const int effect = PyCompile_OpcodeStackEffectWithJump(opcode, argument, jumps ? 1 : 0);
      pending.emplace_back(target, depth + (opcode == RETURN_GENERATOR ? 1 : effect));
    };
    switch (opcode) {
      case RETURN_VALUE:
      case RETURN_CONST:
      case RAISE_VARARGS:
      case RERAISE: break;
      case JUMP_BACKWARD:
      case JUMP_BACKWARD_NO_INTERRUPT: go(next - argument, true); break;
      case JUMP_FORWARD: go(next + argument, true); break;
      case FOR_ITER:
      case SEND:
      case POP_JUMP_IF_FALSE:
      case POP_JUMP_IF_TRUE:
      case POP_JUMP_IF_NONE:
      case POP_JUMP_IF_NOT_NONE: go(next + argument, true); [[fallthrough]];
      default: go(next, false);
    }
  }
  return depths;
}
#endif

}  // namespace pliant::python

#include "python/cpython.h"

#include <internal/pycore_frame.h>
#include <opcode.h>

static_assert(PY_MAJOR_VERSION == 3 && PY_MINOR_VERSION == 11,
              "this file is written for CPython 3.11");

namespace pliant::python {

unsigned assign_tag(PyTypeObject* type) {
  lookup(type, "__class__");  // a lookup gives it one, for the sake of the method cache
  if (current_tag(type) == 0)
    throw std::runtime_error(std::string("the class ") + type->tp_name + " has no version tag");
  return current_tag(type);
}

handle lookup(PyTypeObject* type, const char* name) {
  return lookup(type, steal(PyUnicode_InternFromString(name)));
}

namespace {

struct LruCache {  // the start of lru_cache_object, in Modules/_functoolsmodule.c
  PyObject base;
  void *previous, *next;
  Py_hash_t hash;
  PyObject *key, *result;
  void* wrapper;
  int typed;
  PyObject* cache;
  Py_ssize_t hits;
  PyObject* function;
};

const uint8_t* current_instruction(PyFrameObject* frame, const char* bytecode) {
  return reinterpret_cast<const uint8_t*>(bytecode) +
         ptrdiff_t{2} * _PyInterpreterFrame_LASTI(frame->f_frame);
}

}  // namespace

Py_ssize_t lru_cache_offset() { return offsetof(LruCache, cache); }
handle lru_cache_function(handle cache) { return field_at(cache, offsetof(LruCache, function)); }

std::optional<std::pair<handle, handle>> unbind_method_wrapper(handle value) {
  struct Wrapper {  // wrapperobject, in Objects/descrobject.c
    PyObject base;
    PyObject *descriptor, *self;
  };
  if (type_of(value) != &_PyMethodWrapper_Type) return std::nullopt;
  const auto* wrapper = reinterpret_cast<Wrapper*>(value.ptr());
  return std::pair(handle(wrapper->descriptor), handle(wrapper->self));
}

TraceFunction::TraceFunction(Py_tracefunc function)
    : previous_(PyThreadState_Get()->c_tracefunc),
      previous_argument_(borrow(PyThreadState_Get()->c_traceobj)),
      suspensions_(std::exchange(PyThreadState_Get()->tracing, 0)) {
  PyEval_SetTrace(function, nullptr);
}

TraceFunction::~TraceFunction() {
  PyThreadState_Get()->tracing = suspensions_;
  PyEval_SetTrace(previous_, previous_argument_.ptr());
}

namespace {

// These are guarded by the GIL.
int diversions = 0;
PyObject* diverted_code = nullptr;
Diversion::Handler diverter = nullptr;

PyObject* evaluate(PyThreadState* thread, _PyInterpreterFrame* frame, int throws) {
  PyObject* result = nullptr;
  if (reinterpret_cast<PyObject*>(frame->f_code) == diverted_code &&
      diverter(frame->localsplus[0], frame->localsplus[1], frame->localsplus[2], result))
    return result;  // the caller clears the frame
  return _PyEval_EvalFrameDefault(thread, frame, throws);
}

void exchange_evaluator(_PyFrameEvalFunction from, _PyFrameEvalFunction to) {
  if (_PyInterpreterState_GetEvalFrameFunc(PyInterpreterState_Get()) == from)
    _PyInterpreterState_SetEvalFrameFunc(PyInterpreterState_Get(), to);
}

}  // namespace

Diversion::Diversion(handle function, Handler handler)
    : first_frame_(PyThreadState_Get()->cframe->current_frame) {
  diverted_code = PyFunction_GET_CODE(function.ptr());
  diverter = handler;
  ++diversions;
  exchange_evaluator(_PyEval_EvalFrameDefault, evaluate);
}

Diversion::~Diversion() {
  if (--diversions == 0) exchange_evaluator(evaluate, _PyEval_EvalFrameDefault);
}

bool Diversion::is_inside(const char* qualified_name) const {
  for (const _PyInterpreterFrame* frame = PyThreadState_Get()->cframe->current_frame;
       frame != nullptr && frame != first_frame_; frame = frame->previous) {
    if (PyUnicode_CompareWithASCIIString(frame->f_code->co_qualname, qualified_name) == 0)
      return true;
  }
  return false;
}

void Frame::trace_instructions(bool on) const {
  frame_->f_trace_opcodes = on ? 1 : 0;
  frame_->f_trace_lines = 0;
}

// During an instruction event the interpreter has saved its stack pointer, and it reloads it after.
handle Frame::peek(int depth) const {
  return frame_->f_frame->localsplus[frame_->f_frame->stacktop - 1 - depth];
}

void Frame::replace(int depth, handle value) const {
  PyObject*& slot = frame_->f_frame->localsplus[frame_->f_frame->stacktop - 1 - depth];
  Py_XDECREF(std::exchange(slot, value.inc_ref().ptr()));
}

PyCodeObject* Frame::code() const { return frame_->f_frame->f_code; }
handle Frame::function() const { return reinterpret_cast<PyObject*>(frame_->f_frame->f_func); }
handle Frame::globals() const { return frame_->f_frame->f_globals; }
handle Frame::builtins() const { return frame_->f_frame->f_builtins; }
handle Frame::local(int index) const { return frame_->f_frame->localsplus[index]; }
bool Frame::returns_to_c() const { return frame_->f_frame->is_entry; }

handle Frame::generator() const {
  if (frame_->f_frame->owner != FRAME_OWNED_BY_GENERATOR) return {};
  return reinterpret_cast<PyObject*>(_PyFrame_GetGenerator(frame_->f_frame));
}

int Frame::line() const {
  return PyCode_Addr2Line(code(), _PyInterpreterFrame_LASTI(frame_->f_frame) * 2);
}

bool Frame::drops_result() const {
  const object bytecode = steal(PyCode_GetCode(code()));
  const uint8_t* at = current_instruction(frame_, PyBytes_AS_STRING(bytecode.ptr()));
  const bool is_call = at[0] == CALL;
  for (at += 2; is_call && at[0] == CACHE;) at += 2;
  return is_call && at[0] == POP_TOP;
}

Instruction Frame::decode(const char* bytecode) const {
  using enum Instruction::Action;
  // The instruction after an EXTENDED_ARG has no event of its own.
  const uint8_t* at = current_instruction(frame_, bytecode);
  int argument = at[1];
  for (; at[0] == EXTENDED_ARG; at += 2) argument = argument << 8 | at[3];
  const auto named = [&](Instruction::Action action, int index, bool deletes = false) {
    return Instruction{
        .action = action, .deletes = deletes, .name = PyTuple_GET_ITEM(code()->co_names, index)};
  };
  const auto on_cell = [&](Instruction::Action action) {
    return Instruction{.action = action,
                       .name = PyTuple_GET_ITEM(code()->co_localsplusnames, argument),
                       .cell = local(argument)};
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
    case LOAD_ATTR:
    case LOAD_METHOD:
    case IMPORT_FROM: return named(LoadAttribute, argument);
    case STORE_ATTR:
    case DELETE_ATTR: return named(StoreAttribute, argument, at[0] == DELETE_ATTR);
    case BINARY_SUBSCR: return on_top(LoadItem);
    case STORE_SUBSCR:
    case DELETE_SUBSCR: return {.action = StoreItem, .deletes = at[0] == DELETE_SUBSCR};
    case IMPORT_NAME: return on_top(Import);
    case BINARY_OP:
      if (argument == NB_REMAINDER || argument == NB_INPLACE_REMAINDER) return on_top(Modulo, 2);
      return on_top(argument == NB_ADD || argument == NB_INPLACE_ADD ? Add : Operate, 2);
    case UNARY_POSITIVE:
    case UNARY_NEGATIVE:
    case UNARY_INVERT: return on_top(Operate, 1);
    case COMPARE_OP: return on_top(Compare);
    case IS_OP: return on_top(Identity);
    case CONTAINS_OP: return on_top(Contains);
    case UNARY_NOT:
    case JUMP_IF_FALSE_OR_POP:
    case JUMP_IF_TRUE_OR_POP:
    case POP_JUMP_FORWARD_IF_FALSE:
    case POP_JUMP_FORWARD_IF_TRUE:
    case POP_JUMP_BACKWARD_IF_FALSE:
    case POP_JUMP_BACKWARD_IF_TRUE: return on_top(Test);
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
    case FORMAT_VALUE:
      return {.action = Format, .count = (argument & 4) != 0 ? 2 : 1, .first = argument & 3};
    case BUILD_STRING: return on_top(Join, argument);
    case CALL: return on_top(Call, peek(argument + 1) ? argument + 1 : argument);
    case CALL_FUNCTION_EX: return on_top(CallUnpacking, 1 + (argument & 1));
    case MAKE_FUNCTION: return on_top(MakeFunction);
    case RAISE_VARARGS: return on_top(Raise);
    case RETURN_VALUE:
      return on_top(Return);
      // clang-format off
    case NOP: case RESUME: case POP_TOP: case PUSH_NULL: case COPY: case SWAP: case PRECALL: case KW_NAMES:
    case LOAD_CONST: case LOAD_FAST: case STORE_FAST: case DELETE_FAST: case LOAD_ASSERTION_ERROR:
    case LOAD_CLOSURE: case MAKE_CELL: case COPY_FREE_VARS:
    case BUILD_TUPLE: case BUILD_LIST: case BUILD_CONST_KEY_MAP: case BUILD_SLICE:
    case LIST_APPEND: case LIST_TO_TUPLE: case MATCH_MAPPING: case MATCH_SEQUENCE:
    case JUMP_FORWARD: case JUMP_BACKWARD: case JUMP_BACKWARD_NO_INTERRUPT:
    case POP_JUMP_FORWARD_IF_NONE: case POP_JUMP_FORWARD_IF_NOT_NONE:
    case POP_JUMP_BACKWARD_IF_NONE: case POP_JUMP_BACKWARD_IF_NOT_NONE:
    case RETURN_GENERATOR: case YIELD_VALUE:
    case PUSH_EXC_INFO: case POP_EXCEPT: case CHECK_EXC_MATCH: case RERAISE: case WITH_EXCEPT_START:
      return {};
    // clang-format on
    default: return on_top(Unsupported, at[0]);
  }
}

}  // namespace pliant::python

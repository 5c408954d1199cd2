# Defines pliant::llvm, pliant::schema and pliant::torch, and picks ccache and lld where they exist.

find_program(CCACHE ccache)
if(CCACHE)
  # In depend mode, a miss does not run the preprocessor over torch's headers first.
  set(CMAKE_CXX_COMPILER_LAUNCHER ${CMAKE_COMMAND} -E env CCACHE_BASEDIR=${PROJECT_SOURCE_DIR} CCACHE_DEPEND=1
      CCACHE_SLOPPINESS=pch_defines,time_macros,include_file_mtime,include_file_ctime ${CCACHE})
  add_compile_options("$<$<CXX_COMPILER_ID:Clang>:SHELL:-Xclang -fno-pch-timestamp>")
endif()

include(CheckLinkerFlag)
check_linker_flag(CXX -fuse-ld=lld HAVE_LLD)
# GCC leaves unwind entries for empty code. With lld those hide the next function's, and an exception
# that passes through it aborts the process.
if(HAVE_LLD AND CMAKE_CXX_COMPILER_ID STREQUAL "Clang")
  add_link_options(-fuse-ld=lld)
endif()

if(PLIANT_PYTHON)
  find_package(Python 3.11...<3.14 REQUIRED COMPONENTS Interpreter Development.Module)
endif()

find_package(LLVM 19.1 REQUIRED CONFIG HINTS /usr/lib/llvm-19)
llvm_map_components_to_libnames(LLVM_STATIC_LIBRARIES orcjit jitlink nativecodegen linker bitreader
                                nvptxcodegen nvptxdesc nvptxinfo)
# A wheel may need only what every Linux has. LLVM names Z3, which none of its code here calls, and zstd.
get_target_property(LLVM_SUPPORT_NEEDS LLVMSupport INTERFACE_LINK_LIBRARIES)
list(FILTER LLVM_SUPPORT_NEEDS EXCLUDE REGEX "z3")
list(TRANSFORM LLVM_SUPPORT_NEEDS REPLACE "libzstd_shared" "libzstd_static")
set_target_properties(LLVMSupport PROPERTIES INTERFACE_LINK_LIBRARIES "${LLVM_SUPPORT_NEEDS}")
add_library(pliant::llvm INTERFACE IMPORTED)
target_include_directories(pliant::llvm INTERFACE ${LLVM_INCLUDE_DIRS})
target_link_libraries(pliant::llvm INTERFACE ${LLVM_STATIC_LIBRARIES} ${CMAKE_DL_LIBS})

# The maths that kernels for a GPU call, as bitcode: these functions of libclc in both precisions.
find_file(LIBCLC nvptx64--.bc PATHS /usr/lib/clc REQUIRED)
set(GPU_FUNCTIONS "exp|exp2|expm1|log|log2|log10|log1p|a?(sin|cos|tan)h?|erfc?|pow|atan2|hypot|fmod")
execute_process(COMMAND ${LLVM_TOOLS_BINARY_DIR}/llvm-extract --recursive --keep-const-init
                        "--rfunc=^_Z[0-9](${GPU_FUNCTIONS})[fd]+$" ${LIBCLC} -o ${PROJECT_BINARY_DIR}/libclc.bc
                COMMAND_ERROR_IS_FATAL ANY)
file(READ ${PROJECT_BINARY_DIR}/libclc.bc GPU_MATHS HEX)
string(REGEX REPLACE ".." "0x\\0," GPU_MATHS "${GPU_MATHS}")
file(CONFIGURE OUTPUT generated/libclc.inc CONTENT "${GPU_MATHS}")

# The format of a saved model needs only headers: FlatBuffers', xxHash's, and the one made from its schema.
find_program(FLATC flatc REQUIRED)
find_path(FLATBUFFERS_INCLUDE flatbuffers/flatbuffers.h REQUIRED)
find_file(XXHASH xxhash.h REQUIRED)
set(SCHEMA ${PROJECT_SOURCE_DIR}/src/format/model.fbs)
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${SCHEMA})
execute_process(COMMAND ${FLATC} --cpp --scoped-enums --cpp-std c++17 -o ${PROJECT_BINARY_DIR}/flatc ${SCHEMA}
                COMMAND_ERROR_IS_FATAL ANY)
# They get a folder of their own, so that a build with a sysroot sees no other header of this system.
file(COPY ${FLATBUFFERS_INCLUDE}/flatbuffers ${XXHASH} DESTINATION ${PROJECT_BINARY_DIR}/schema)
configure_file(${PROJECT_BINARY_DIR}/flatc/model_generated.h schema/model_generated.h COPYONLY)
add_library(pliant::schema INTERFACE IMPORTED)
target_include_directories(pliant::schema INTERFACE ${PROJECT_BINARY_DIR}/schema)

# Torch's own CMake package wants a CUDA toolkit whenever the wheel has CUDA in it. Only the CPU
# libraries are needed, and pybind11 must be the copy that torch was built with, which it ships.
if(NOT TORCH_ROOT)
  find_package(Python REQUIRED COMPONENTS Interpreter)
  execute_process(
    COMMAND ${Python_EXECUTABLE} -c
            "import importlib.util as u; print(u.find_spec('torch').submodule_search_locations[0])"
    OUTPUT_VARIABLE TORCH_ROOT OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)
endif()
file(STRINGS "${TORCH_ROOT}/include/torch/headeronly/version.h" TORCH_VERSION
     REGEX "#define TORCH_VERSION_(MAJOR|MINOR|PATCH) ")
string(REGEX MATCHALL "[0-9]+" TORCH_VERSION "${TORCH_VERSION}")
list(JOIN TORCH_VERSION . TORCH_VERSION)
add_library(pliant::torch INTERFACE IMPORTED)
target_include_directories(pliant::torch INTERFACE "${TORCH_ROOT}/include"
                           "${TORCH_ROOT}/include/torch/csrc/api/include")
target_link_libraries(pliant::torch INTERFACE "${TORCH_ROOT}/lib/libtorch_cpu.so"
                      "${TORCH_ROOT}/lib/libc10.so")

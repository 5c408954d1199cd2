cmake_minimum_required(VERSION 3.25)
project(pliant LANGUAGES C CXX)

option(PLIANT_DEVELOP "Build the C++ tests, and treat warnings as errors" OFF)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_VISIBILITY_INLINES_HIDDEN ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
set(CMAKE_CXX_FLAGS_RELEASE "-O2 -DNDEBUG")

include(cmake/Dependencies.cmake)

add_compile_options(-Wall -Wextra -Wno-missing-field-initializers -ffp-contract=off)
if(PLIANT_DEVELOP)
  add_compile_options(-Werror)
endif()

# One library for each layer, so that a layer sees only the headers of what it links.
function(pliant_layer name)
  file(GLOB sources CONFIGURE_DEPENDS src/${name}/*.cpp)
  add_library(pliant_${name} OBJECT ${sources})
  target_include_directories(pliant_${name} PUBLIC src)
  target_link_libraries(pliant_${name} PRIVATE ${ARGN})
endfunction()

pliant_layer(shape)
pliant_layer(ir)
pliant_layer(kernel)
pliant_layer(passes)
pliant_layer(jit pliant::llvm)
pliant_layer(runtime pliant::torch)
pliant_layer(capture pliant::torch)
pliant_layer(python pliant::torch Python::Module)

target_precompile_headers(pliant_runtime PRIVATE src/runtime/torch.h)
target_precompile_headers(pliant_capture REUSE_FROM pliant_runtime)
target_precompile_headers(pliant_python PRIVATE src/python/python.h)

set(PLIANT_CORE pliant_shape pliant_ir pliant_kernel pliant_passes pliant_jit pliant::llvm)

Python_add_library(_C MODULE WITH_SOABI)
target_link_libraries(_C PRIVATE ${PLIANT_CORE} pliant_runtime pliant_capture pliant_python
                                 pliant::torch "${TORCH_ROOT}/lib/libtorch_python.so")
# Hidden, so that another copy of LLVM in the process, such as Triton's, never meets ours.
target_link_options(_C PRIVATE -Wl,--exclude-libs,ALL -Wl,--gc-sections)
install(TARGETS _C DESTINATION pliant)

if(PLIANT_DEVELOP)
  find_package(GTest REQUIRED)
  file(GLOB test_sources CONFIGURE_DEPENDS tests/cpp/*.cpp)
  add_executable(pliant_tests ${test_sources})
  target_link_libraries(pliant_tests PRIVATE ${PLIANT_CORE} GTest::gtest_main GTest::gmock)
endif()

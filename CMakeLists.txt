cmake_minimum_required(VERSION 3.25)
project(pliant VERSION 0.1.0 LANGUAGES C CXX)

option(PLIANT_DEVELOP "Build the C++ tests, and treat warnings as errors" OFF)
option(PLIANT_PYTHON "Build the Python extension" ON)
option(PLIANT_CPP "Build libpliant, for programs without Python" ON)
option(PLIANT_SANITIZE "Build with AddressSanitizer and UBSan" OFF)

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

if(PLIANT_SANITIZE)
  # LLVM's classes have no type information for `vptr` to read, and its kernels none for `function`.
  set(sanitizers -fsanitize=address,undefined -fno-sanitize=vptr,function -fno-sanitize-recover=all)
  add_compile_options(${sanitizers} -O1 -gline-tables-only -fno-omit-frame-pointer)
  add_link_options(${sanitizers})
  add_compile_definitions(PLIANT_SANITIZE)
endif()

# One library for each set of dependencies: a folder sees the headers of LLVM, torch or Python only
# if its library links that. scripts/check_layers.py checks the includes between folders.
function(pliant_objects name)
  cmake_parse_arguments(PARSE_ARGV 1 given "" "" "FOLDERS;LINKS")
  list(TRANSFORM given_FOLDERS REPLACE ".+" "src/\\0/*.cpp")
  file(GLOB_RECURSE sources CONFIGURE_DEPENDS ${given_FOLDERS})
  add_library(pliant_${name} OBJECT ${sources})
  target_include_directories(pliant_${name} PUBLIC src)
  target_link_libraries(pliant_${name} PRIVATE ${given_LINKS})
endfunction()

pliant_objects(core FOLDERS shape ir kernel passes plan)
target_precompile_headers(pliant_core PRIVATE <algorithm> <functional> <memory> <ranges> <string> <unordered_map>)
pliant_objects(format FOLDERS format LINKS pliant::schema)
pliant_objects(jit FOLDERS jit LINKS pliant::llvm)
target_include_directories(pliant_jit SYSTEM PRIVATE ${PROJECT_BINARY_DIR}/generated)
pliant_objects(runtime FOLDERS aten transaction ops backend runtime explain capture distributed driver saved
               LINKS pliant::torch pliant::schema)
target_precompile_headers(pliant_runtime PRIVATE src/aten/torch.h)

set(PLIANT_CORE pliant_core pliant_format pliant_jit pliant::llvm)
set(PLIANT_COMPILER ${PLIANT_CORE} pliant_runtime pliant::torch)
# Hidden, so that another copy of LLVM in the process, such as Triton's, never meets ours.
set(PLIANT_HIDDEN -Wl,--exclude-libs,ALL -Wl,--gc-sections)

if(PLIANT_PYTHON)
  pliant_objects(python FOLDERS python LINKS pliant::torch pliant::schema Python::Module)
  target_precompile_headers(pliant_python PRIVATE src/python/cpython/python.h)
  set_source_files_properties(src/python/module.cpp PROPERTIES COMPILE_DEFINITIONS PLIANT_VERSION="${PROJECT_VERSION}")
  Python_add_library(_C MODULE WITH_SOABI)
  target_link_libraries(_C PRIVATE ${PLIANT_COMPILER} pliant_python "${TORCH_ROOT}/lib/libtorch_python.so")
  target_link_options(_C PRIVATE ${PLIANT_HIDDEN})
  file(WRITE ${PROJECT_BINARY_DIR}/torch_version.txt ${TORCH_VERSION})
  install(TARGETS _C DESTINATION pliant COMPONENT python)
  install(FILES ${PROJECT_BINARY_DIR}/torch_version.txt DESTINATION pliant COMPONENT python)
  # The licences of what is linked in.
  foreach(package llvm-19-dev libclc-19 libflatbuffers-dev libxxhash-dev libzstd-dev zlib1g-dev)
    file(REAL_PATH /usr/share/doc/${package}/copyright licence)
    install(FILES ${licence} DESTINATION pliant/licenses RENAME ${package} COMPONENT python OPTIONAL)
  endforeach()
endif()

if(PLIANT_CPP)
  pliant_objects(api FOLDERS api LINKS pliant::torch pliant::schema)
  target_include_directories(pliant_api PRIVATE include)
  target_precompile_headers(pliant_api REUSE_FROM pliant_runtime)
  add_library(pliant SHARED)
  target_link_libraries(pliant PRIVATE ${PLIANT_COMPILER} pliant_api)
  target_link_options(pliant PRIVATE ${PLIANT_HIDDEN})
  set_target_properties(pliant PROPERTIES INSTALL_RPATH "${TORCH_ROOT}/lib")

  include(CMakePackageConfigHelpers)
  configure_package_config_file(cmake/pliantConfig.cmake.in pliantConfig.cmake INSTALL_DESTINATION lib/cmake/pliant)
  write_basic_package_version_file(pliantConfigVersion.cmake COMPATIBILITY AnyNewerVersion)
  install(TARGETS pliant DESTINATION lib COMPONENT cpp)
  install(DIRECTORY include/pliant DESTINATION include COMPONENT cpp)
  install(FILES ${PROJECT_BINARY_DIR}/pliantConfig.cmake ${PROJECT_BINARY_DIR}/pliantConfigVersion.cmake
          DESTINATION lib/cmake/pliant COMPONENT cpp)
endif()

if(PLIANT_DEVELOP)
  set_property(SOURCE tests/api/load_test.cpp tests/format/format_test.cpp tests/format/fuzzer.cpp
               tests/jit/aarch64_test.cpp PROPERTY COMPILE_DEFINITIONS PLIANT_TESTS="${PROJECT_SOURCE_DIR}/tests")

  # What stands in for a GPU: a driver that interprets PTX, and a device for torch.
  file(GLOB machine_sources CONFIGURE_DEPENDS tests/support/simulator/*.cpp tests/support/simulator/ptx/*.cpp)
  list(FILTER machine_sources EXCLUDE REGEX "_test\\.cpp$")
  add_library(pliant_machine OBJECT ${machine_sources})
  target_include_directories(pliant_machine PUBLIC tests)
  file(GLOB device_sources CONFIGURE_DEPENDS tests/support/simulator/device/*.cpp)
  add_library(pliant_simulator SHARED ${device_sources})
  target_include_directories(pliant_simulator PRIVATE src)
  target_link_libraries(pliant_simulator PRIVATE pliant_machine pliant::torch)
  target_compile_options(pliant_simulator PRIVATE -O0)
  target_precompile_headers(pliant_simulator PRIVATE src/aten/torch.h)

  find_package(GTest REQUIRED)
  file(GLOB_RECURSE test_sources CONFIGURE_DEPENDS tests/*.cpp)
  list(FILTER test_sources INCLUDE REGEX "_test\\.cpp$")
  list(FILTER test_sources EXCLUDE REGEX "/tests/api/[^/]*$")
  add_executable(pliant_tests ${test_sources} src/backend/cpu/arena.cpp)
  target_include_directories(pliant_tests PRIVATE tests)
  llvm_map_components_to_libnames(aarch64 aarch64codegen aarch64desc aarch64info)
  target_link_libraries(pliant_tests PRIVATE ${PLIANT_CORE} ${aarch64} pliant::schema pliant_machine GTest::gtest_main
                        GTest::gmock)
  target_compile_options(pliant_tests PRIVATE -O0)
  target_precompile_headers(pliant_tests PRIVATE <gmock/gmock.h>)

  # It links only with PLIANT_SANITIZE. Without that it is here for clang-tidy.
  add_executable(pliant_fuzzer EXCLUDE_FROM_ALL tests/format/fuzzer.cpp)
  target_include_directories(pliant_fuzzer PRIVATE tests)
  target_link_libraries(pliant_fuzzer PRIVATE ${PLIANT_CORE} pliant::schema)
  target_link_options(pliant_fuzzer PRIVATE -fsanitize=fuzzer)
  if(PLIANT_SANITIZE)
    foreach(target core format fuzzer)
      target_compile_options(pliant_${target} PRIVATE -fsanitize=fuzzer-no-link)
    endforeach()
  endif()
endif()

if(PLIANT_DEVELOP AND PLIANT_CPP)
  file(GLOB api_test_sources CONFIGURE_DEPENDS tests/api/*.cpp)
  add_executable(pliant_api_tests ${api_test_sources})
  target_include_directories(pliant_api_tests PRIVATE include)
  target_link_libraries(pliant_api_tests PRIVATE pliant pliant::torch pliant::schema GTest::gtest_main GTest::gmock
                        ${CMAKE_DL_LIBS})
  target_compile_options(pliant_api_tests PRIVATE -O0)
  # From version 18 on, clang names `const_data_ptr<T>` otherwise than torch 2.11's library does.
  if(TORCH_VERSION VERSION_LESS 2.14)
    target_compile_options(pliant_api_tests PRIVATE $<$<CXX_COMPILER_ID:Clang>:-fclang-abi-compat=17>)
  endif()
  # For clang-tidy. `make demo-cpp` builds them as a user would.
  add_library(pliant_example OBJECT EXCLUDE_FROM_ALL examples/cpp/ranker.cpp examples/cpp/serve.cpp)
  target_include_directories(pliant_example PRIVATE include)
  target_link_libraries(pliant_example PRIVATE pliant::torch)
endif()

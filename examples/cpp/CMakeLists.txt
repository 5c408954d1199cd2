cmake_minimum_required(VERSION 3.25)
project(examples LANGUAGES CXX)

find_package(pliant REQUIRED)
foreach(program ranker serve)
  add_executable(${program} ${program}.cpp)
  target_link_libraries(${program} PRIVATE pliant::pliant)
endforeach()

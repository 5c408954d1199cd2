cmake_minimum_required(VERSION 3.25)
project(ranker LANGUAGES CXX)

find_package(pliant REQUIRED)
add_executable(ranker ranker.cpp)
target_link_libraries(ranker PRIVATE pliant::pliant)

# Builds two_wrappers.c against an installed devsession: cmake -B build -DCMAKE_PREFIX_PATH=PREFIX
cmake_minimum_required(VERSION 3.16)
project(two_wrappers C)

find_package(devsession 0.2 REQUIRED)

add_executable(two_wrappers two_wrappers.c)
target_link_libraries(two_wrappers PRIVATE devsession::devsession)

add_executable(two_wrappers_static two_wrappers.c)
target_link_libraries(two_wrappers_static PRIVATE devsession::static)

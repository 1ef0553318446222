cmake_minimum_required(VERSION 3.16)
project(greedy C)

find_package(shmrate 0.1 REQUIRED)

add_executable(greedy greedy.c)
target_link_libraries(greedy PRIVATE shmrate::static)

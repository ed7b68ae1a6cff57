//! One suite for both backends. It runs on what `Session::new` opens.

#![allow(
    clippy::undocumented_unsafe_blocks,
    reason = "each kernel stands beside the test that launches it"
)]

#[macro_use]
mod support;

mod arenas;
mod bad_input;
mod c_programs;
mod captures;
mod checking;
mod collecting;
mod compile_cache;
mod compile_options;
mod compiled_code;
mod compiling;
mod deep_copies;
mod device_code;
mod endurance;
mod examples;
mod faults;
mod files;
mod gate;
mod grids;
mod groups;
mod held_streams;
mod intrinsics;
mod kernel_bugs;
mod launches;
mod memory;
mod model;
mod open_answers;
mod other_libraries;
mod ownership;
mod pointers;
mod pool;
mod races;
mod ranks;
mod recorded_memory;
mod recorded_programs;
mod recording;
mod remedies;
mod replaying;
mod round_trips;
mod rows;
mod services;
mod signatures;
mod spilling;
mod stand_in;
mod streams;
mod strided;
mod symbols;
mod tensors;
mod threads;
mod tracing;
mod type_errors;
mod typed;
mod typed_builds;
mod unchanged;
mod waiting;
mod whole_files;

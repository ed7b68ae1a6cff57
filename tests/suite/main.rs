//! One suite for both backends. It runs on what `Session::new` opens.
//!
//! Under compute-sanitizer, leave out the tests that fault on purpose, hold a stream, or only start
//! other programs. `races::` passes there only when run alone, and graphs with loops need the GPU
//! to themselves. With a launch timeout, the sanitizer gives up during a first test that runs in a
//! child process, and the next one hangs. `SUITE` is this suite's binary:
//!
//! ```sh
//! DEVSESSION_CHECK=separate DEVSESSION_TEST_OPERATIONS=4000 \
//!   compute-sanitizer --launch-timeout 0 --report-api-errors no \
//!   --target-processes application-only SUITE --skip stand_in:: --skip unchanged:: \
//!   --skip faults:: --skip checking:: --skip held_streams --skip waiting:: --skip tracing:: \
//!   --skip ranks:: --skip replaying:: --skip c_programs --skip examples:: \
//!   --skip remedies::process --skip endurance --skip races::
//! compute-sanitizer --tool racecheck --target-processes application-only SUITE \
//!   arenas:: collecting:: rows:: wrappers_kernels
//! ```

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

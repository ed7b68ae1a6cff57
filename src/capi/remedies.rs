//! Tells a C caller the names for what a remedy says in Rust's.

use crate::Error::{self, *};

/// Rust's and C's. They go by the error, because other messages quote kernels that may be called `copy`.
fn names(error: &Error) -> &'static [[&'static str; 2]] {
    match error {
        FreedSinceRecording { .. } => &[["swap", "ds_recording_swap"]],
        WrongSession { .. } => &[["copy_from_session", "ds_copy_from_session"]],
        OutOfMemory { .. } => &[["evict", "ds_evict"]],
        UnknownAddress { .. } => &[["adopt", "ds_adopt"], ["collect", "ds_collect"]],
        ReadOnly { .. } => &[["Arg::read_only", "ds_arg_read_only"]],
        Invalid { .. } => &[
            ["swap", "ds_recording_swap"],
            ["write_to", "DS_AT_POSITION"],
            ["length_field", "DS_LENGTH_FIELD"],
            ["constant_length", "DS_LENGTH_CONSTANT"],
        ],
        Io { .. } => &[["read_from", "DS_AT_POSITION"], ["write_to", "DS_AT_POSITION"]],
        Compile { .. } => &[
            ["CompileOptions::link", "ds_compile_options.linked_files"],
            ["CompileOptions::define", "ds_compile_options.defines"],
            ["CompileOptions::include_dir", "ds_compile_options.include_dirs"],
            ["Grid::shared_bytes", "ds_grid.shared_bytes"],
        ],
        BadImage { .. } | Unsupported { .. } => &[
            ["compile", "ds_compile"],
            ["copy", "ds_copy_at"],
            ["free", "ds_free"],
            ["lend", "ds_lend"],
            ["record", "ds_event_record"],
            ["download_into", "ds_download_pinned"],
            ["Pinned", "ds_pinned"],
            ["replay_while", "ds_replay_while"],
        ],
        UnknownKernel { .. } => &[["CompileOptions::instance", "ds_compile_options.instances"]],
        BadGrid { .. } | Fault { .. } => &[
            ["Kernel::resident_grid", "ds_kernel_resident_grid"],
            ["Grid::cluster", "ds_launch_clusters"],
            ["Grid::shared_bytes", "ds_grid.shared_bytes"],
        ],
        HeapExhausted { .. } | HeapInUse { .. } => {
            &[["Builder::heap_size", "ds_options.heap_size"]]
        }
        _ => &[],
    }
}

/// The error's message and then those names. None of it is rewritten, since it may hold the caller's text.
pub(super) fn message_for_c(error: &Error) -> String {
    let message = error.to_string();
    let is_quoted = |name| ['`', '('].iter().any(|end| message.contains(&format!("`{name}{end}")));
    let quoted = names(error).iter().filter(|[rust, _]| is_quoted(rust));
    let notes: Vec<_> = quoted.map(|[rust, c]| format!("`{c}` for `{rust}`")).collect();
    match notes.is_empty() {
        true => message,
        false => format!("{} (in C, {})", message.trim_end(), notes.join(", ")),
    }
}

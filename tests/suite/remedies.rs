//! Each test provokes an error, and then does what its message says. Remedies that need a test's
//! own setting, such as the heap's size or a second rank, are tried beside that feature's tests.

mod buffers;
mod kernels;
mod neighbours;
mod process;
mod recordings;

/// What a failed call's message has between two phrases.
fn advised<T>(outcome: devsession::Result<T>, before: &str, after: &str) -> String {
    let message = outcome.map(drop).expect_err("the call succeeded").to_string();
    let advice = message.split_once(before).and_then(|(_, rest)| rest.split_once(after));
    advice.unwrap_or_else(|| panic!("{before:?} and {after:?} are not in: {message}")).0.into()
}

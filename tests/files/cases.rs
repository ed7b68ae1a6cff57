//! The sources in this folder, for the suite and for the tests of NVRTC that need no GPU.

/// Each source, with the two parts of its first line.
fn split(all: &'static str, separator: &str) -> Vec<(&'static str, &'static str, &'static str)> {
    let cases = all.split("\n//// ").skip(1).map(|case| {
        let (title, source) = case.split_once('\n').unwrap();
        let (first, second) = title.split_once(separator).unwrap();
        (first, second, source)
    });
    cases.collect()
}

/// A kernel's name, what it stores, and the source.
pub fn programs() -> Vec<(&'static str, &'static str, &'static str)> {
    split(include_str!("programs.cu"), " = ")
}

/// Checks each source that must be refused, and returns what went otherwise.
pub fn wrong_refusals(compile: impl Fn(&str) -> Result<(), (&'static str, String)>) -> Vec<String> {
    let outcomes =
        split(include_str!("refused.cu"), ": ").into_iter().map(|(kind, phrase, source)| {
            match compile(source) {
                Err((found, message))
                    if found == kind
                        && message.contains(phrase)
                        && message.lines().count() < 30 =>
                {
                    None
                }
                other => Some(format!("{source}gave {other:?}")),
            }
        });
    outcomes.flatten().collect()
}

/// An error's variant and message, in the crate or outside it.
macro_rules! described {
    ($errors:ident, $error:expr) => {
        match $error {
            error @ $errors::HostCode { .. } => ("HostCode", error.to_string()),
            error @ $errors::Compile { .. } => ("Compile", error.to_string()),
            error @ $errors::Unsupported { .. } => ("Unsupported", error.to_string()),
            error => ("another", error.to_string()),
        }
    };
}
pub(super) use described;

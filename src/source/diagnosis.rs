//! Turns a compiler's log into the error that says what to do.

use super::Source;
use super::text::without_comments;
use crate::Error;

const MAX_LOG_LINES: usize = 200;
const HOST_ONLY_CODE: [&str; 5] =
    ["<<<", "cudaMalloc", "cudaMemcpy", "cudaDeviceSynchronize", "std::cout"];

pub(crate) fn refusal(source: &Source, log: &str) -> Error {
    let code = without_comments(&source.text, false);
    let launches = HOST_ONLY_CODE
        .iter()
        .any(|sign| code.contains(sign) && log.contains(sign.trim_start_matches("std::")));
    let has_main = code.split_whitespace().any(|word| word == "main" || word.starts_with("main("));
    let host_code = launches || has_main || log.contains("not allowed in JIT mode");
    let name = source.name.clone();
    let log = log.lines().take(MAX_LOG_LINES).collect::<Vec<_>>().join("\n");
    if host_code { Error::HostCode { name, log } } else { Error::Compile { name, log } }
}

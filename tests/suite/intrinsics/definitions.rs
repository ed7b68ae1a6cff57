//! Finds what the CPU backend's headers define, by reading them after the preprocessor.

use crate::support::run;
use std::process::Command;

macro_rules! headers {
    ($($name:literal)*) => {
        [$(($name, include_str!(concat!("../../../kernels/support/cpu/", $name)))),*]
    };
}

const HEADERS: [(&str, &str); 13] = headers!(
    "vectors.h" "maths.h" "packed.h" "intrinsics.h" "atomics.h" "warp.h" "small_floats.h"
    "half.h" "bfloat16.h" "complex.h" "constants.h" "groups.h" "collectives.h"
);

pub struct Function {
    pub name: String,
    /// The types of its parameters, unless it is a template, a member, or in a group's namespace.
    pub parameters: Option<Vec<String>>,
}

/// The public functions. The rest are in `devsession_cpu` or have a trailing underscore.
pub fn functions() -> std::io::Result<Vec<Function>> {
    let folder = tempfile::tempdir()?;
    let ours = folder.path().join("devsession/cpu");
    std::fs::create_dir_all(&ours)?;
    let mut unit = String::new();
    for (name, text) in HEADERS {
        std::fs::write(ours.join(name), text)?;
        if name != "small_floats.h" {
            unit += &format!("#include \"devsession/cpu/{name}\"\n");
        }
    }
    for (name, text) in [("unit.cpp", &*unit), ("cuda_fp16.h", ""), ("cooperative_groups.h", "")] {
        std::fs::write(folder.path().join(name), text)?;
    }
    let flags =
        ["-E", "-P", "-I.", "-DDEVSESSION_INLINED=inline", "-DDEVSESSION_OPAQUE=", "unit.cpp"];
    // Such a template stands for a plain function.
    let text =
        run(Command::new("c++").args(flags).current_dir(&folder)).replace("template <int = 0>", "");

    let mut found = vec![];
    scan(&mut &*text, Scope::Global, &mut found);
    Ok(found)
}

pub fn constants() -> impl Iterator<Item = &'static str> {
    let lines = HEADERS.iter().flat_map(|(_, text)| text.lines());
    let macros = lines.filter_map(|line| line.strip_prefix("#define ")?.split(' ').next());
    macros.filter(|name| name.starts_with("CUDART_"))
}

pub fn words(text: &str) -> impl DoubleEndedIterator<Item = &str> {
    text.split(|c: char| !c.is_alphanumeric() && c != '_').filter(|word| !word.is_empty())
}

#[derive(Clone, Copy, PartialEq, PartialOrd)]
enum Scope {
    Global,
    Nested,
    Private,
}

/// Reads declarations up to the brace that closes the scope.
fn scan(text: &mut &str, scope: Scope, found: &mut Vec<Function>) {
    while let Some(end) = text.find(['{', '}', ';']) {
        let (head, mark) = (text[..end].trim(), text.as_bytes()[end]);
        *text = &text[end + 1..];
        match mark {
            b'}' => return,
            b';' => continue,
            _ => {}
        }
        let has = |wanted| words(head).any(|word| word == wanted);
        let inner = if scope == Scope::Private || has("namespace") && has("devsession_cpu") {
            Scope::Private
        } else if has("namespace") && has("devsession_short_names") {
            Scope::Global
        } else if has("namespace") || has("struct") || head.starts_with("class") {
            Scope::Nested
        } else {
            found.extend(function(head, scope == Scope::Global && !has("template")));
            Scope::Private
        };
        scan(text, inner, found);
    }
}

fn function(head: &str, is_plain: bool) -> Option<Function> {
    // The parentheses in a template's own parameters come before `inline`.
    let head = head.rsplit_once("inline ").map_or(head, |(_, rest)| rest);
    let (before, after) = head.split_once('(')?;
    let name = match before.find("operator") {
        Some(_) if !is_plain => return None,
        Some(start) => &before[start..],
        None => words(before).next_back().filter(|name| !name.ends_with('_'))?,
    };
    let without_name = |parameter: &str| {
        let parameter = parameter.split('=').next().unwrap_or_default().trim();
        parameter.rsplit_once(' ').map_or(parameter, |(kind, _)| kind).to_owned()
    };
    let parameters = after.split(')').next()?.split(',').map(without_name);
    let is_plain = is_plain && !before.contains("::");
    Some(Function { name: name.to_owned(), parameters: is_plain.then(|| parameters.collect()) })
}

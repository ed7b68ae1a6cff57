//! A call of every function that the headers define. Most are derived from their signatures.

use super::definitions::{self, words};
use crate::support::Outcome;
use std::collections::HashSet;

/// Plain functions that are undefined on arbitrary arguments, or whose error has no bound there.
fn has_narrow_domain(name: &str) -> bool {
    name.ends_with("_sync")
        || "__powf __tanf norm normf rnorm rnormf nan nanf __fns __syncwarp"
            .split(' ')
            .any(|narrow| narrow == name)
}

/// Each call is a list of expressions, parted by `;`, in the terms of `by_hand.txt`.
pub fn all() -> std::io::Result<Vec<String>> {
    let functions = definitions::functions()?;
    let derived = functions.iter().filter(|function| !has_narrow_domain(&function.name));
    let derived =
        derived.filter_map(|function| Some(call(&function.name, function.parameters.as_ref()?)));
    let by_hand = include_str!("by_hand.txt").lines();
    let by_hand = by_hand.filter(|line| !line.is_empty() && !line.starts_with('#'));
    let constants = definitions::constants().map(str::to_owned);
    Ok(derived.chain(constants).chain(by_hand.flat_map(alternatives)).collect())
}

fn alternatives(line: &str) -> Vec<String> {
    let Some((before, rest)) = line.split_once("$[") else { return vec![line.to_owned()] };
    let (choices, after) = rest.split_once(']').expect("a list of alternatives has no end");
    choices.split(' ').flat_map(|choice| alternatives(&[before, choice, after].concat())).collect()
}

/// What the function may write through a pointer or a reference is recorded after its result.
fn call(name: &str, parameters: &[String]) -> String {
    let (mut arguments, mut written) = (vec![], String::new());
    for (index, parameter) in parameters.iter().enumerate() {
        let kind = parameter.trim_start_matches("const ").trim_end_matches(['*', '&']);
        let value = value(kind, index);
        if parameter.starts_with("const ") || kind == parameter {
            arguments.push(value);
        } else {
            let star = if parameter.ends_with('&') { "*" } else { "" };
            arguments.push(format!("{star}AT({index}, {value})"));
            written += &format!("; *CELL({index}, {kind})");
        }
    }
    format!("{name}({}){written}", arguments.join(", "))
}

fn value(kind: &str, index: usize) -> String {
    let pair = |maker, letter| format!("{maker}({letter}{index}, {letter}{})", index + 4);
    match kind {
        "float" => format!("f{index}"),
        "double" => format!("d{index}"),
        "__half" => format!("h{index}"),
        "__nv_bfloat16" => format!("b{index}"),
        "float2" | "cuFloatComplex" => pair("make_float2", 'f'),
        "cuDoubleComplex" => pair("make_double2", 'd'),
        "__half2" => pair("__half2", 'h'),
        "__nv_bfloat162" => pair("__nv_bfloat162", 'b'),
        "bool" => "false".to_owned(),
        _ => format!("same_bits<{kind}>(i{index})"),
    }
}

#[test]
fn every_function_of_the_headers_is_in_a_call() -> Outcome {
    let calls = all()?.join("\n") + include_str!("harness.cu");
    let called: HashSet<_> = words(&calls).collect();
    let functions = definitions::functions()?;
    assert!(functions.len() > 1200, "only {} functions were found", functions.len());
    let names = functions.iter().map(|function| &*function.name);
    let missed: Vec<_> =
        names.filter(|name| !name.starts_with("operator") && !called.contains(name)).collect();
    assert!(missed.is_empty(), "by_hand.txt needs calls of {missed:?}");
    Ok(())
}

//! Makes the CPU backend evaluate operands from the left, as a GPU does. g++ takes a call's arguments from the right.
//!
//! An expression that has two operands with effects, or one beside a read of what it changes, becomes a
//! block that first gives each of those operands a name. Effects are told by names alone. Taking too much
//! for one is harmless, since the order is then only spelled out.

use super::declarations::{Declaration, Kind, Space};
use super::edits::Edits;
use super::program::Program;
use super::syntax::is_type_keyword;
use std::collections::HashSet;
use std::ops::Range;

const ASSIGNMENTS: [&str; 11] = ["=", "+=", "-=", "*=", "/=", "%=", "&=", "|=", "^=", "<<=", ">>="];
/// Besides those, what ends an expression or puts its parts in order.
const SEQUENCERS: [&str; 9] = [";", ",", "&&", "||", "?", ":", "return", "else", "do"];
const STATEMENTS: [&str; 4] = ["if", "while", "for", "switch"];
const UNEVALUATED: [&str; 6] =
    ["sizeof", "decltype", "alignof", "noexcept", "static_assert", "asm"];
const BUILT_IN_EFFECTS: [&str; 5] = ["atomic", "printf", "malloc", "clock", "curand"];

struct Operand {
    tokens: Range<usize>,
    /// Whether it has effects. Any other is a variable whose value is read.
    is_effect: bool,
    /// Whether its value is taken at once, even if it refers to a variable.
    is_copied: bool,
}

struct Orderer<'p, 't, 'a> {
    program: &'p Program<'t, 'a>,
    edits: &'p mut Edits,
    /// The names of the functions that may have effects.
    impure: &'p HashSet<&'a str>,
    function: &'p Declaration<'a>,
}

pub(super) fn spell_out(program: &Program<'_, '_>, edits: &mut Edits) {
    let functions = program.declarations.iter().enumerate().filter(|(index, function)| {
        function.body.as_ref().is_some_and(|body| edits.kept[body.start])
            && !program.is_ours(*index)
    });
    let functions: Vec<_> = functions.map(|(_, function)| function).collect();
    let mut impure = HashSet::new();
    loop {
        let known = impure.len();
        for function in &functions {
            let name = function.name(&program.syntax);
            let is_new = !impure.contains(name) && has_effects(program, function, &impure);
            impure.extend(is_new.then_some(name));
        }
        if impure.len() == known {
            break;
        }
    }
    for function in functions {
        let body = program.syntax.inside(function.body.as_ref().map_or(0, |body| body.start));
        Orderer { program, edits, impure: &impure, function }.sequence(body);
    }
}

fn is_on_device(program: &Program<'_, '_>, name: &str) -> bool {
    program.declared(name).map(|index| &program.declarations[index]).any(|variable| {
        variable.kind == Kind::Variable && matches!(variable.space, Space::Device | Space::Shared)
    })
}

fn has_effects<'a>(
    program: &Program<'_, 'a>,
    function: &Declaration<'a>,
    impure: &HashSet<&str>,
) -> bool {
    let syntax = &program.syntax;
    let words = || function.body.clone().into_iter().flatten().map(|at| syntax.text(at));
    let params = function.head.params.clone().unwrap_or_default();
    let is_method = (function.scope.class.is_some() || program.owner(function).is_some())
        && !program.classes.contains(function.name(syntax))
        && syntax.text(params.end + 1) != "const";
    let is_mutable = |param: Range<usize>| {
        syntax.find(param.clone(), &["&", "&&", "*", "["]).is_some()
            && syntax.text(param.start) != "const"
    };
    let reaches_out = is_method
        || syntax.split(params).into_iter().any(is_mutable)
        || words().any(|word| {
            matches!(word, "static" | "__shared__" | "->") || is_on_device(program, word)
        });
    reaches_out && words().any(|word| ASSIGNMENTS.contains(&word) || matches!(word, "++" | "--"))
        || words()
            .any(|word| word != "operator" && impure.contains(word) || is_built_in_effect(word))
}

fn is_built_in_effect(name: &str) -> bool {
    BUILT_IN_EFFECTS.iter().any(|start| name.starts_with(start))
}

impl Orderer<'_, '_, '_> {
    /// Orders each expression among statements, or among parts that are in order already.
    fn sequence(&mut self, range: Range<usize>) {
        let syntax = &self.program.syntax;
        let (mut start, mut at) = (range.start, range.start);
        while at < range.end {
            let (text, open) =
                (syntax.text(at), at + 1 + usize::from(syntax.text(at + 1) == "constexpr"));
            let inner = match text {
                "{" if at == start || !syntax.is_name(at - 1) && syntax.before(at) != ">" => {
                    Some(at)
                }
                _ => STATEMENTS.contains(&text).then_some(open),
            };
            if inner.is_none() && !is_sequencer(text) {
                at = self.after(at);
                continue;
            }
            self.expression(start..at);
            inner.into_iter().for_each(|open| self.sequence(syntax.inside(open)));
            at = inner.map_or(at + 1, |open| syntax.after(open));
            start = at;
        }
        self.expression(start..range.end);
    }

    /// The token after this one, and after the brackets or template arguments that it starts.
    fn after(&self, at: usize) -> usize {
        let syntax = &self.program.syntax;
        let end = syntax.after_operand(at);
        let is_template = matches!(syntax.text(end), "(" | "::" | "{")
            && syntax.find(at..end, &["&&", "||", "?", ";"]).is_none();
        if is_template { end } else { syntax.after(at) }
    }

    fn expression(&mut self, range: Range<usize>) {
        let (syntax, mut operands) = (&self.program.syntax, vec![]);
        self.collect(range.clone(), &mut operands);
        let words = |operand: &Operand| operand.tokens.clone().map(|at| syntax.text(at));
        let conflicts = |effect: &Operand, other: &Operand| {
            let name = syntax.text(other.tokens.start);
            let are_apart =
                effect.tokens.end <= other.tokens.start || other.tokens.end <= effect.tokens.start;
            effect.is_effect
                && are_apart
                && (other.is_effect
                    || words(effect).any(|word| word == name)
                    || is_on_device(self.program, name))
        };
        if !operands.iter().any(|operand| operand.is_effect) {
            return;
        }
        let is_named = |one: &&Operand| {
            operands.iter().any(|other| conflicts(one, other) || conflicts(other, one))
        };
        let mut names = String::new();
        for Operand { tokens, is_copied, .. } in operands.iter().filter(is_named) {
            let (name, value) = (
                format!("devsession_operand_{}_{}", tokens.start, tokens.end),
                self.edits.take(syntax.tokens, tokens.clone()),
            );
            names += &format!("{} {name} = {value}; ", if *is_copied { "auto" } else { "auto&&" });
            self.edits.insert(tokens.start, &format!("static_cast<decltype({name})&&>({name})"));
        }
        if names.is_empty() {
            return;
        }
        // Two names in a row declare a variable, which a block would hide.
        let is_word = |at: usize| syntax.is_name(at) || is_type_keyword(syntax.text(at));
        let mut outermost =
            std::iter::successors(Some(range.start), |&at| Some(syntax.after_operand(at)))
                .take_while(|&at| at < range.end);
        let declares = matches!(syntax.before(range.start), ";" | "{" | "}")
            && outermost.any(|at| {
                is_word(at) && syntax.text(at) != "new" && syntax.is_name(syntax.after_operand(at))
            });
        if declares {
            self.edits.surround(range, &names, "");
        } else {
            self.edits.surround(range, &format!("({{ {names}"), "; })");
        }
    }

    /// Adds the operands in a range that has no sequencer, each after those inside it.
    fn collect(&mut self, range: Range<usize>, operands: &mut Vec<Operand>) {
        let (syntax, mut at) = (&self.program.syntax, range.start);
        while at < range.end {
            if UNEVALUATED.contains(&syntax.text(at)) {
                at = syntax.after(at + 1);
                continue;
            }
            let start = at;
            at += usize::from(matches!(syntax.text(at), "++" | "--"));
            while start < at && syntax.text(at) == "*" {
                at += 1;
            }
            at += usize::from(syntax.text(at) == "::");
            let (first, mut is_effect, mut is_variable) =
                (at, start < at && syntax.text(start) != "::", true);
            // Goes along a chain such as `a.b[c]->d(e)`.
            let mut name = first;
            while at < range.end {
                match syntax.text(at) {
                    "(" | "[" | "{" => {
                        let is_call = at > first && syntax.text(at) == "(";
                        let has_hidden = self.brackets(at, is_call.then_some(name), operands);
                        is_effect |= has_hidden || is_call && self.is_impure(name);
                        is_variable &= at > first && syntax.text(at) == "[";
                        at = syntax.after(at);
                        // What follows a cast is another operand.
                        if syntax.after(first) == at
                            && syntax.text(first) == "("
                            && syntax.text(at) == "("
                        {
                            break;
                        }
                    }
                    "." | "->" | "::" if at > first => {
                        is_variable &= syntax.text(at) != "::";
                        name = at + 1 + usize::from(syntax.text(at + 1) == "template");
                        at = self.after(name);
                    }
                    "++" | "--" if at > first => (is_effect, at) = (true, at + 1),
                    _ if at == first && syntax.is_name(at) && syntax.text(at) != "new" => {
                        at = self.after(at)
                    }
                    _ => break,
                }
            }
            // A name after a type is being declared or made.
            let follows_type = syntax.is_name(start.wrapping_sub(1))
                && !is_sequencer(syntax.before(start))
                || is_type_keyword(syntax.before(start));
            let is_read =
                is_variable && at > first && syntax.before(start) != "&" && !syntax.is_name(at);
            if start < at && !(follows_type && start > range.start) && (is_effect || is_read) {
                operands.push(Operand {
                    tokens: start..at,
                    is_effect,
                    is_copied: !is_effect || matches!(syntax.text(start), "++" | "--"),
                });
            }
            at = at.max(start + 1);
        }
    }

    /// Deals with what the brackets hold, which are a call's if it has a `callee`. Returns whether they have
    /// effects that stay inside, and that no operand stands for.
    fn brackets(
        &mut self,
        open: usize,
        callee: Option<usize>,
        operands: &mut Vec<Operand>,
    ) -> bool {
        let syntax = &self.program.syntax;
        let (inside, mut parts) = (syntax.inside(open), vec![]);
        let (mut start, mut at) = (inside.start, inside.start);
        while at <= inside.end {
            if at == inside.end || callee.is_some() && syntax.text(at) == "," {
                parts.push(std::mem::replace(&mut start, at + 1)..at);
            }
            at = if at == inside.end { at + 1 } else { self.after(at).min(inside.end) };
        }
        let mut has_hidden = false;
        for (position, part) in parts.into_iter().enumerate() {
            let is_ordered = syntax.text(open) == "{"
                || syntax.outermost(part.clone()).any(|at| {
                    syntax.text(at) != "," && is_sequencer(syntax.text(at))
                        || syntax.text(at) == "{"
                        || callee.is_none() && syntax.text(at) == ","
                });
            let is_reference = callee.is_some_and(|callee| self.takes_reference(callee, position));
            if !is_ordered {
                self.collect(part.clone(), operands);
                let whole = operands.pop_if(|last| callee.is_some() && last.tokens == part);
                let whole = whole.filter(|whole| whole.is_effect || !is_reference);
                operands.extend(whole.map(|whole| Operand { is_copied: !is_reference, ..whole }));
                continue;
            }
            self.sequence(part.clone());
            let is_lambda = part.clone().any(|at| syntax.text(at) == ";");
            let acts = |at: usize| {
                matches!(syntax.text(at), "++" | "--")
                    || ASSIGNMENTS.contains(&syntax.text(at)) && syntax.text(open) != "{"
                    || syntax.is_name(at) && syntax.text(at + 1) == "(" && self.is_impure(at)
            };
            let has_effects = !is_lambda && part.clone().any(acts);
            match callee.filter(|_| syntax.text(part.start) != "{") {
                Some(_) => operands.extend(has_effects.then_some(Operand {
                    tokens: part,
                    is_effect: true,
                    is_copied: !is_reference,
                })),
                None => {
                    has_hidden |=
                        has_effects && (syntax.text(open) != "{" || syntax.is_name(open - 1))
                }
            }
        }
        has_hidden
    }

    /// Whether the name is a variable of the function, such as a lambda or a generator.
    fn is_local(&self, callee: usize) -> bool {
        let syntax = &self.program.syntax;
        let name = syntax.text(callee);
        let is_declared = |at: usize| {
            syntax.text(at) == name
                && (syntax.is_name(at - 1)
                    || matches!(syntax.before(at), "auto" | "&" | "&&" | ">"))
                && matches!(syntax.text(at + 1), "=" | "," | ")" | ";" | "{" | "(")
        };
        !matches!(syntax.before(callee), "." | "->" | "::")
            && (self.function.head.end + 1..callee).any(is_declared)
    }

    fn is_impure(&self, callee: usize) -> bool {
        let name = self.program.syntax.text(callee);
        let is_function = || {
            self.program
                .named(name)
                .any(|index| self.program.declarations[index].kind != Kind::Variable)
        };
        self.impure.contains(name)
            || is_built_in_effect(name)
            || !is_function() && self.is_local(callee)
    }

    fn takes_reference(&self, callee: usize, position: usize) -> bool {
        let Program { syntax, declarations, .. } = self.program;
        let is_made = syntax.is_name(callee.wrapping_sub(1)) || syntax.before(callee) == ">";
        let namesakes = self
            .program
            .named(syntax.text(callee))
            .filter_map(|index| declarations[index].head.params.clone());
        is_made
            || self.is_local(callee)
            || namesakes.map(|params| syntax.split(params)).any(|params| {
                params
                    .get(position)
                    .or(params.last())
                    .is_some_and(|param| syntax.find(param.clone(), &["&", "&&"]).is_some())
            })
    }
}

fn is_sequencer(text: &str) -> bool {
    ASSIGNMENTS.contains(&text) || SEQUENCERS.contains(&text)
}

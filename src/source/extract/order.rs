//! Makes the CPU backend evaluate operands from the left, as a GPU does. g++ takes a call's arguments from the right.
//!
//! An expression that has two operands with effects, or one beside a read of what it changes, becomes a
//! lambda that first gives each of those operands a name. A variable's or a member's constructor gets braces, which
//! are in order. Taking too much for an effect is harmless, since the order is then only spelled out.

use super::declarations::{Declaration, Kind, Template};
use super::edits::Edits;
use super::effects::{
    self, SUBSCRIPT, follows_type, is_assignment, is_built_in_effect, is_on_device,
};
use super::program::Program;
use std::collections::HashSet;
use std::ops::Range;

/// Besides assignments, what ends an expression or puts its parts in order.
const SEQUENCERS: [&str; 9] = [";", ",", "&&", "||", "?", ":", "return", "else", "do"];
const STATEMENTS: [&str; 4] = ["if", "while", "for", "switch"];
const UNEVALUATED: [&str; 6] =
    ["sizeof", "decltype", "alignof", "noexcept", "static_assert", "asm"];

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
    /// The first pack whose elements have effects.
    pack: &'p mut Option<usize>,
}

/// Fails, with a line for the log, on what can't be put in order.
pub(super) fn spell_out(program: &Program<'_, '_>, edits: &mut Edits) -> Result<(), String> {
    let (syntax, mut pack) = (&program.syntax, None);
    let kept = program.declarations.iter().enumerate().filter(|&(index, declaration)| {
        edits.kept[declaration.body.as_ref().map_or(declaration.tokens.end - 1, |body| body.start)]
            && !program.is_ours(index)
    });
    let is_field = |field: &Declaration<'_>| {
        field.kind == Kind::Variable
            && field.scope.class.is_some()
            && field.members.is_empty()
            && !field.has(syntax, "static")
    };
    let (functions, others): (Vec<_>, Vec<_>) = kept
        .map(|(_, declaration)| declaration)
        .partition(|declaration| declaration.body.is_some());
    let impure = effects::impure_names(program, &functions);
    for function in functions.into_iter().chain(others.into_iter().filter(|field| is_field(field)))
    {
        let mut orderer = Orderer { program, edits, impure: &impure, function, pack: &mut pack };
        let Some(body) = &function.body else {
            orderer.sequence(function.head.end..function.tokens.end);
            continue;
        };
        let initialisers = syntax.outermost(function.signature_end(syntax)..body.start);
        initialisers
            .filter(|&at| matches!(syntax.text(at), "(" | "{"))
            .for_each(|open| orderer.construct(open));
        orderer.sequence(syntax.inside(body.start));
    }
    pack.map_or(Ok(()), |at| Err(format!(
        "{}: error: the CPU backend can't evaluate these arguments from the left, as a GPU does; expand the pack between braces first",
        program.expanded.place(&syntax.tokens[at])
    )))
}

impl Orderer<'_, '_, '_> {
    /// Orders each expression among statements, or among parts that are in order already.
    fn sequence(&mut self, range: Range<usize>) {
        let syntax = &self.program.syntax;
        let (mut start, mut at, mut declares) = (range.start, range.start, false);
        while at < range.end {
            let (text, open) =
                (syntax.text(at), at + 1 + usize::from(syntax.text(at + 1) == "constexpr"));
            // A name after a type or after another declarator is a variable, and not a call.
            let is_declarator = syntax.is_name(at)
                && (at > start
                    && (follows_type(syntax, at)
                        || syntax.text(start) == "decltype" && syntax.after(start + 1) == at
                        || syntax.before(at) == ">" && self.closes_type(start, at))
                    || declares && syntax.before(at) == ",");
            let inner = match text {
                "{" if at == start => Some(at),
                "{" if !syntax.is_name(at - 1)
                    && syntax.before(at) != ">"
                    && syntax.text(syntax.after(at)) != "(" =>
                {
                    Some(at)
                }
                _ => STATEMENTS.contains(&text).then_some(open),
            };
            declares = (declares || is_declarator) && text != ";";
            if is_declarator && matches!(syntax.text(at + 1), "(" | "{") {
                self.construct(at + 1);
                (start, at) = (syntax.after(at + 1), syntax.after(at + 1));
            } else if inner.is_none() && !is_sequencer(text) {
                at = self.after(at);
            } else {
                self.expression(start..at);
                inner.into_iter().for_each(|open| self.sequence(syntax.inside(open)));
                at = inner.map_or(at + 1, |open| syntax.after(open));
                start = at;
            }
        }
        self.expression(start..range.end);
    }

    /// Whether the `>` before `at` ends a type such as `Pair<int>` with which a statement starts.
    fn closes_type(&self, start: usize, at: usize) -> bool {
        let syntax = &self.program.syntax;
        matches!(syntax.before(start), ";" | "{" | "}" | ":")
            && (start..at)
                .any(|name| syntax.text(name + 1) == "<" && syntax.after_operand(name) == at)
    }

    /// Orders a constructor's arguments.
    fn construct(&mut self, open: usize) {
        let (syntax, inside) = (&self.program.syntax, self.program.syntax.inside(open));
        if syntax.text(open) == "("
            && syntax.split(inside.clone()).len() > 1
            && self.acts(inside.clone())
        {
            for (at, brace) in [(open, "{"), (inside.end, "}")] {
                self.edits.kept[at] = false;
                self.edits.append(at, brace);
            }
        }
        self.sequence(inside);
    }

    /// Whether these tokens may have an effect.
    fn acts(&self, mut range: Range<usize>) -> bool {
        let syntax = &self.program.syntax;
        range.any(|at| {
            matches!(syntax.text(at), "++" | "--")
                || is_assignment(syntax.text(at))
                || syntax.is_name(at)
                    && matches!(syntax.text(at + 1), "(" | "<")
                    && self.is_impure(at)
        })
    }

    /// The token after this one, and after the brackets or template arguments that it starts.
    fn after(&self, at: usize) -> usize {
        let syntax = &self.program.syntax;
        let end = syntax.after_operand(at);
        let is_variable = || {
            self.program.declared(syntax.text(at)).any(|index| {
                let declaration = &self.program.declarations[index];
                declaration.kind == Kind::Variable && declaration.template == Template::Generic
            })
        };
        let is_template = (matches!(syntax.text(end), "(" | "::" | "{")
            || syntax.text(at + 1) == "<" && is_variable())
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
        if !names.is_empty() {
            let opening = format!("::devsession_unwrap([&] {{ {names} return (");
            self.edits.surround(range, &opening, "), ::devsession_wrap(); }())");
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
                        let is_list = is_call
                            || syntax.text(at) == "{"
                                && syntax.inside(at).all(|at| syntax.text(at) != ";");
                        let has_hidden = self.brackets(at, is_list.then_some(name), operands);
                        is_effect |= has_hidden
                            || is_call
                                && (self.is_impure(name)
                                    || matches!(syntax.before(at), ")" | "]" | "}"))
                            || syntax.text(at) == "["
                                && at > first
                                && self.impure.contains(SUBSCRIPT);
                        is_variable &= at > first && syntax.text(at) == "[";
                        at = syntax.after(at);
                        // What follows a cast is another operand.
                        if syntax.after(first) == at
                            && syntax.text(first) == "("
                            && syntax.text(at) == "("
                            && syntax.text(first + 1) != "*"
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
            let follows_type = follows_type(syntax, start) || syntax.before(start) == "new";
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
            let designator =
                syntax.find(part.clone(), &["="]).filter(|_| syntax.text(part.start) == ".");
            let part = designator.map_or(part.start, |equals| equals + 1)..part.end;
            if syntax.before(part.end) == "..." {
                *self.pack =
                    self.pack.or((syntax.text(open) == "(" && self.acts(part)).then_some(open));
                continue;
            }
            let is_ordered = syntax.text(open) == "{" && callee.is_none()
                || syntax.outermost(part.clone()).any(|at| {
                    syntax.text(at) != "," && is_sequencer(syntax.text(at))
                        || callee.is_none() && syntax.text(at) == ","
                });
            let is_reference = callee.is_some_and(|callee| {
                !syntax.is_name(callee)
                    || syntax.text(open) == "{"
                    || self.takes_reference(callee, position)
            });
            if !is_ordered {
                self.collect(part.clone(), operands);
                let whole = operands.pop_if(|last| callee.is_some() && last.tokens == part);
                let whole = whole.filter(|whole| whole.is_effect || !is_reference);
                operands.extend(whole.map(|whole| Operand { is_copied: !is_reference, ..whole }));
                continue;
            }
            self.sequence(part.clone());
            let is_lambda = part.clone().any(|at| syntax.text(at) == ";");
            let has_effects = !is_lambda && self.acts(part.clone());
            match callee {
                Some(_) => operands.extend(has_effects.then_some(Operand {
                    tokens: part,
                    is_effect: true,
                    is_copied: !is_reference,
                })),
                None => has_hidden |= has_effects,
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
                    || matches!(syntax.before(at), "auto" | "&" | "&&" | ">" | "*"))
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
            || self.program.syntax.text(callee + 1) == "("
                && !is_function()
                && (self.is_local(callee) || self.program.named(name).next().is_some())
    }

    fn takes_reference(&self, callee: usize, position: usize) -> bool {
        let Program { syntax, declarations, .. } = self.program;
        let is_made = syntax.is_name(callee.wrapping_sub(1)) || syntax.before(callee) == ">";
        let namesakes = self
            .program
            .named(syntax.text(callee))
            .filter_map(|index| declarations[index].head.params.clone());
        let refers = |range| syntax.find(range, &["&", "&&"]).is_some();
        let is_alias_of_reference = |at: usize| {
            let mut aliases = self.program.named(syntax.text(at)).map(|index| &declarations[index]);
            aliases.any(|alias| alias.kind == Kind::Type && refers(alias.tokens.clone()))
        };
        is_made
            || self.is_local(callee)
            || namesakes.map(|params| syntax.split(params)).any(|params| {
                params.get(position).or(params.last()).is_some_and(|param| {
                    refers(param.clone()) || param.clone().any(is_alias_of_reference)
                })
            })
    }
}

fn is_sequencer(text: &str) -> bool {
    is_assignment(text) || SEQUENCERS.contains(&text)
}

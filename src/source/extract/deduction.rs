//! Works out a template's arguments where a launch does not spell them out: from the declared types of its
//! arguments, and from the calls of the template that launches it.
//!
//! It goes by the tokens alone. A wrong guess can only add an instance, which has its true name or is left out.

use super::declarations::{Declaration, Kind, Template};
use super::program::{Program, Side};
use super::resolver::{Bindings, Resolver};
use super::syntax::is_type_keyword;
use std::ops::Range;

/// How many launching templates may call each other, and how many instances of one are followed.
const MAX_DEPTH: usize = 4;
const MAX_INSTANCES: usize = 16;
const QUALIFIERS: [&str; 9] =
    ["const", "constexpr", "static", "volatile", "__restrict__", "__restrict", "&", "&&", "extern"];

/// A type without its qualifiers and stars, whether it is `const` behind those, and how many stars it has.
struct Written(Range<usize>, bool, usize);

/// Each list of arguments that the use of `template` at `at`, in the declaration `site`, may have.
pub(super) fn arguments<'a>(
    program: &Program<'_, 'a>,
    site: usize,
    at: usize,
    template: usize,
) -> Vec<Bindings<'a>> {
    at_depth(program, site, at, template, MAX_DEPTH, &mut (MAX_INSTANCES * MAX_INSTANCES))
}

fn at_depth<'a>(
    program: &Program<'_, 'a>,
    site: usize,
    at: usize,
    template: usize,
    depth: usize,
    budget: &mut usize,
) -> Vec<Bindings<'a>> {
    let Program { declarations, syntax, sides, .. } = program;
    let mut own = vec![vec![]];
    if declarations[site].template == Template::Generic && depth > 0 {
        let name = declarations[site].name(syntax);
        let callers = (0..declarations.len()).filter(|&caller| {
            sides[caller] == Side::Host && declarations[caller].members.is_empty() && caller != site
        });
        for caller in callers {
            let Declaration { template, tokens, body, .. } = &declarations[caller];
            let range =
                if *template == Template::Instantiation { Some(tokens) } else { body.as_ref() };
            let calls = range.cloned().into_iter().flatten();
            for call in calls
                .filter(|&at| syntax.text(at) == name && matches!(syntax.text(at + 1), "<" | "("))
            {
                let Some(left) = budget.checked_sub(1) else { break };
                *budget = left;
                own.extend(at_depth(program, caller, call, site, depth - 1, budget));
            }
        }
    }
    // PyTorch's macros call a lambda for each type, under the name `scalar_t`.
    let dispatch = (declarations[site].tokens.start..at)
        .map(|at| syntax.text(at))
        .rfind(|word| word.starts_with("AT_DISPATCH_"));
    if let Some(name) = dispatch {
        let (integers, reals) = (["int", "long"].into_iter(), ["float", "double"].into_iter());
        let types = integers
            .filter(|_| !name.contains("FLOATING"))
            .chain(reals.filter(|_| !name.contains("INTEGRAL")));
        let with = |scalar| {
            own.iter().map(move |bindings| [&bindings[..], &[("scalar_t", vec![scalar])]].concat())
        };
        own = types.flat_map(with).collect();
    }
    let mut found = vec![];
    for bindings in own {
        let new = bind(&mut Resolver::new(program, site, bindings), at, &declarations[template]);
        found.extend(new.filter(|new| found.len() < MAX_INSTANCES && !found.contains(new)));
    }
    found
}

/// The words for each of the template's parameters, up to the first that keeps its default.
fn bind<'a>(
    resolver: &mut Resolver<'_, '_, 'a>,
    at: usize,
    template: &Declaration<'a>,
) -> Option<Bindings<'a>> {
    let syntax = &resolver.program.syntax;
    let (end, open) = (syntax.after_operand(at), template.tokens.start + 1);
    let inner = |open: usize, end: usize| {
        syntax.split(open + 1..end - usize::from(syntax.before(end) == ">"))
    };
    let given = if end > at + 1 { inner(at + 1, end) } else { vec![] };
    let call = match syntax.text(end) {
        "<<<" => syntax.find(end..syntax.tokens.len(), &[">>>", ";"])? + 1,
        _ => end,
    };
    let values = if syntax.text(call) == "(" { syntax.split(syntax.inside(call)) } else { vec![] };
    let params = syntax.split(template.head.params.clone()?);
    let mut bindings = vec![];
    for (index, param) in inner(open, syntax.after_angles(open)?).into_iter().enumerate() {
        let default = syntax.find(param.clone(), &["="]);
        let name = syntax.before(default.unwrap_or(param.end));
        let words = match given.get(index) {
            Some(given) => resolver.resolve(given.clone()).map(without_extra_closer)?,
            None => match params
                .iter()
                .zip(&values)
                .find_map(|(param, value)| deduce(resolver, name, param.clone(), value.clone()))
            {
                Some(deduced) => deduced,
                None => return default.map(|_| bindings),
            },
        };
        bindings.push((name, words));
    }
    Some(bindings)
}

/// The last argument of `k<A<B>>` ends in the token that closes both lists.
fn without_extra_closer(mut words: Vec<&str>) -> Vec<&str> {
    if let Some(last) = words.last_mut().filter(|last| last.starts_with(">>")) {
        *last = &last[1..];
    }
    words
}

/// What `name` is if a parameter such as `const T* x` gets this value.
fn deduce<'a>(
    resolver: &mut Resolver<'_, '_, 'a>,
    name: &str,
    param: Range<usize>,
    value: Range<usize>,
) -> Option<Vec<&'a str>> {
    let (program, syntax) = (resolver.program, &resolver.program.syntax);
    let Written(pattern, adds_const, stars) = declared(program, param);
    if pattern.len() != 1 || syntax.text(pattern.start) != name {
        return None;
    }
    let literal = syntax.text(value.start);
    if value.len() == 1 && literal.starts_with(|c: char| c.is_ascii_digit()) {
        let real = if literal.ends_with('f') { "float" } else { "double" };
        return (stars == 0).then(|| vec![if literal.contains('.') { real } else { "int" }]);
    }
    let site = &program.declarations[resolver.site];
    let Written(base, is_const, given) = match site.template {
        Template::Instantiation => declared(program, value),
        _ => type_of(program, site, value, MAX_DEPTH)?,
    };
    let mut words = resolver.resolve(base).filter(|words| !words.is_empty())?;
    words.extend((is_const && given > 0 && !(adds_const && given == stars)).then_some("const"));
    words.extend(std::iter::repeat_n("*", given.checked_sub(stars)?));
    Some(words)
}

/// The type of a parameter, of the first variable in a declaration, or in a cast.
fn declared(program: &Program<'_, '_>, range: Range<usize>) -> Written {
    let syntax = &program.syntax;
    let (range, name) = syntax.parameter(range);
    let end = name.unwrap_or(range.end);
    let is_extra = |at: &usize| QUALIFIERS.contains(&syntax.text(*at)) || syntax.text(*at) == "*";
    let start = (range.start..end).find(|at| !is_extra(at)).unwrap_or(end);
    let base = start..(start..end).rfind(|at| !is_extra(at)).map_or(start, |last| last + 1);
    let is_const = (range.start..start).chain([base.end]).any(|at| syntax.text(at) == "const");
    let stars = (base.end..end).filter(|&at| syntax.text(at) == "*").count();
    Written(base, is_const, stars + usize::from(name.is_some() && syntax.text(end + 1) == "["))
}

/// The type of a cast, of a tensor's `data_ptr<T>()`, or of a variable with or without an offset.
fn type_of<'a>(
    program: &Program<'_, 'a>,
    site: &Declaration<'a>,
    value: Range<usize>,
    depth: usize,
) -> Option<Written> {
    let (syntax, first) = (&program.syntax, value.start);
    let angled =
        |name: usize| declared(program, name + 2..syntax.after_operand(name).max(name + 3) - 1);
    if let Some(method) = value
        .clone()
        .find(|&at| matches!(syntax.text(at), "data_ptr" | "data") && syntax.text(at + 1) == "<")
    {
        let Written(base, is_const, stars) = angled(method);
        if syntax.text(first) != "(" && !syntax.text(first).ends_with("_cast") {
            return Some(Written(base, is_const, stars + 1));
        }
    }
    match syntax.text(first) {
        "(" if syntax.after(first) < value.end => {
            return Some(declared(program, syntax.inside(first)));
        }
        cast if cast.ends_with("_cast") => return Some(angled(first)),
        _ if syntax.is_name(first) && (value.len() == 1 || syntax.text(first + 1) == "+") => {}
        _ => return None,
    }
    let global = program
        .declared(syntax.text(first))
        .map(|index| &program.declarations[index])
        .find(|global| global.kind == Kind::Variable);
    let scopes = [Some(site.tokens.start..first), global.map(|global| global.tokens.clone())];
    let is_in_params =
        |at: usize| site.head.params.as_ref().is_some_and(|params| params.contains(&at));
    let mut namesakes = scopes
        .into_iter()
        .flatten()
        .flat_map(Iterator::rev)
        .filter(|&at| syntax.text(at) == syntax.text(first));
    let (start, name) = namesakes.find_map(|name| {
        let ends = |at: usize| {
            matches!(syntax.text(at), ";" | "{" | "}")
                || is_in_params(name) && matches!(syntax.text(at), "(" | ",")
        };
        let start = (0..name).rfind(|&at| ends(at)).map_or(0, |end| end + 1);
        let own = syntax.head(start..name + 1, false).name?;
        let is_typed = own > start
            && (syntax.tokens[own - 1].is_word() || matches!(syntax.before(own), "*" | "&" | ">"));
        let has_ended = syntax.closed_between(site.tokens.start, name, first).next().is_some();
        let is_outermost = !has_ended && syntax.outermost(start..name + 1).any(|at| at == name);
        let follows_comma = (own..name)
            .rfind(|&at| syntax.text(at) != "*")
            .is_some_and(|at| syntax.text(at) == ",");
        let starts_type = syntax.is_name(start)
            || is_type_keyword(syntax.text(start))
            || QUALIFIERS.contains(&syntax.text(start));
        (is_typed && starts_type && is_outermost && (own == name || follows_comma))
            .then_some((start, name))
    })?;
    let Written(base, is_const, _) = declared(program, start..name + 1);
    if syntax.text(base.start) == "auto" {
        let end = syntax.find(name..first, &[";"]).filter(|_| syntax.text(name + 1) == "=")?;
        return type_of(program, site, name + 2..end, depth.checked_sub(1)?);
    }
    let marks = (base.end..name).rev().map(|at| syntax.text(at)).take_while(|&text| text != ",");
    Some(Written(
        base,
        is_const,
        marks.filter(|&text| text == "*").count() + usize::from(syntax.text(name + 1) == "["),
    ))
}

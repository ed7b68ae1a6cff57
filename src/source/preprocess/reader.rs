//! Walks through the files, and obeys their directives.

use super::characters::check_characters;
use super::expanded::{Call, Directive, Expanded, FIRST_USER_FILE, Linked, Role};
use super::files::{Files, real_path};
use super::macros::{Following, Macro, Macros, expand, source_error};
use super::system::Libraries;
use crate::source::headers;
use crate::source::input::Source;
use crate::source::lexer::{Kind, Token, spell};
use crate::source::target::Target;
use crate::source::text;
use crate::types::limits::INCLUDE_DEPTH;
use crate::{Error, Result};
use bumpalo::Bump;
use std::collections::{BTreeSet, HashMap, HashSet};
use std::path::PathBuf;
use std::rc::Rc;

pub(super) const NO_ASSERT: &str = "#undef assert\n#define assert(...) ((void)0)";

pub(super) struct OpenFile<'a> {
    pub tokens: Rc<[Token<'a>]>,
    pub at: usize,
    pub path: Option<PathBuf>,
    pub file: u32,
    /// What a `#line` has added to its line numbers.
    pub shift: u32,
    /// How many conditionals were open at its start.
    pub conditionals: usize,
    /// Whether a file that is linked with this one has had its declarations, so that only its directives count.
    pub is_repeat: bool,
}

pub(super) struct Conditional {
    pub active: bool,
    /// Whether no later branch can be taken.
    pub decided: bool,
    pub tests_unknown_version: bool,
}

pub(super) struct Reader<'a, 's> {
    pub source: &'s Source,
    pub target: &'s Target,
    pub flipped: &'s BTreeSet<usize>,
    pub macros: Macros<'a>,
    pub files: Files<'a>,
    pub open: Vec<OpenFile<'a>>,
    pub conditionals: Vec<Conditional>,
    /// How many conditions were left for the compiler to check.
    pub checks: usize,
    /// Whether the compiler has been given a header of the toolkit's.
    pub passed_header: bool,
    pub undefined: HashSet<&'a str>,
    pub once: HashSet<PathBuf>,
    /// For each file, how many linked files had been started when it was first read, and its index then.
    pub first_readers: HashMap<PathBuf, (usize, u32)>,
    pub libraries: Libraries,
    pub pushed: HashMap<&'a str, Vec<Option<Rc<Macro<'a>>>>>,
    /// The tokens of the call that is being expanded.
    pub written: Vec<Token<'a>>,
    /// The file and the line of the latest token or directive.
    pub place: (u32, u32),
    pub out: Expanded<'a>,
}

/// Returns the tokens read so far, and the error that stopped it, if any. `flipped` has the numbers
/// of the conditions that the compiler found misjudged, which take the other branch.
pub(crate) fn preprocess<'a>(
    arena: &'a Bump,
    source: &Source,
    target: &Target,
    flipped: &BTreeSet<usize>,
) -> (Expanded<'a>, Result<()>) {
    // Reading the C++ library takes longer than reading most sources.
    let with_std = source.text.contains("std::") || source.text.contains("namespace std");
    let (expanded, outcome) = read(arena, source, target, flipped, with_std);
    let names_std = |token: &Token<'_>| token.text == "std" && token.file >= FIRST_USER_FILE;
    let is_wanted = expanded.tokens.iter().any(names_std)
        || source.options.instances.iter().any(|name| name.contains("std"));
    if is_wanted && !with_std {
        read(arena, source, target, flipped, true)
    } else {
        (expanded, outcome)
    }
}

fn read<'a>(
    arena: &'a Bump,
    source: &Source,
    target: &Target,
    flipped: &BTreeSet<usize>,
    with_std: bool,
) -> (Expanded<'a>, Result<()>) {
    let mut reader = Reader {
        source,
        target,
        flipped,
        macros: Macros::new(arena),
        files: Files::new(arena),
        open: vec![],
        conditionals: vec![],
        checks: 0,
        passed_header: false,
        undefined: HashSet::new(),
        once: HashSet::new(),
        first_readers: HashMap::new(),
        libraries: Libraries::default(),
        pushed: HashMap::new(),
        written: vec![],
        place: (0, 0),
        out: Expanded::default(),
    };
    reader.out.files = vec!["<built in>".into(), "devsession/library.h".into()];
    let outcome = reader.run(with_std).map_err(|error| match error {
        Error::Compile { log, .. } => Error::Compile {
            name: source.name.clone(),
            log: format!("{}: error: {log}", reader.place()),
        },
        other => other,
    });
    reader.out.macros.extend(reader.macros.defined.keys());
    (reader.out, outcome)
}

impl<'a> Following<'a> for Reader<'a, '_> {
    fn macros(&mut self) -> &mut Macros<'a> {
        &mut self.macros
    }

    fn opens_arguments(&self) -> bool {
        self.open
            .last()
            .and_then(|open| open.tokens.get(open.at))
            .is_some_and(|next| next.text == "(")
    }

    fn take(&mut self) -> Result<Option<Token<'a>>> {
        let token = self.next()?;
        self.written.extend(token);
        Ok(token)
    }
}

impl<'a> Reader<'a, '_> {
    fn run(&mut self, with_std: bool) -> Result<()> {
        let Source { name, path, text, options, .. } = self.source;
        self.define_privately(&self.target.macros(options))?;
        let defines =
            options.defines.iter().map(|(name, value)| format!("#define {name} {value}\n"));
        let defines = defines.collect::<String>();
        if options.defines.iter().any(|(name, _)| name == "NDEBUG") {
            self.emit_directive(NO_ASSERT.into(), Role::Always);
        }
        let file = self.name_file("<defines>");
        self.push(self.files.tokens(&defines), file, None)?;
        for library in [if with_std { headers::STD_NAMES } else { "" }, headers::C_NAMES] {
            self.push(self.files.tokens(library), FIRST_USER_FILE - 1, None)?;
        }
        self.read_to_end()?;
        let (at_start, file) = (self.macros.defined.clone(), self.name_file(name));
        self.first_readers.extend(
            path.iter().filter_map(|path| Some((real_path(path, self.source).ok()?, (0, file)))),
        );
        self.push(self.files.tokens(text), file, path.clone())?;
        self.read_to_end()?;
        // Each linked file starts with the macros that the first one did.
        for path in &options.linked {
            let ended = std::mem::replace(&mut self.macros.defined, at_start.clone());
            let is_same = |name: &str| {
                ended
                    .get(name)
                    .zip(at_start.get(name))
                    .is_some_and(|(one, other)| Rc::ptr_eq(one, other))
            };
            let changed: BTreeSet<_> = ended
                .keys()
                .chain(at_start.keys())
                .copied()
                .filter(|name| !is_same(name))
                .collect();
            changed
                .into_iter()
                .filter(|name| ended.get(name).is_none_or(|old| !old.private))
                .for_each(|name| self.restate(name));
            self.once.clear();
            self.undefined.clear();
            let start = self.out.tokens.len();
            self.out.linked.push(Linked { tokens: start..start, repeated: vec![] });
            self.read_file(path.clone()).and_then(|()| self.read_to_end())?;
            self.out
                .linked
                .last_mut()
                .into_iter()
                .for_each(|linked| linked.tokens.end = self.out.tokens.len());
        }
        Ok(())
    }

    fn read_to_end(&mut self) -> Result<()> {
        while let Some(first) = self.next()? {
            if !self.macros.may_expand(&first) {
                self.out.tokens.push(first);
                continue;
            }
            (self.written, self.macros.used_private) = (vec![first], false);
            let expansion = expand(self, &[first])?;
            check_characters(&expansion)?;
            let frozen = expansion.iter().filter(|token| token.frozen).map(|token| token.text);
            let frozen = frozen.filter_map(|name| Some((name, self.macros.defined.get(name)?)));
            let frozen = frozen
                .filter(|(_, named)| !named.private)
                .map(|(name, named)| (name, named.text.clone()));
            let start = self.out.tokens.len();
            self.out.calls.push(Call {
                written: std::mem::take(&mut self.written),
                expansion: start..start + expansion.len(),
                is_private: self.macros.used_private,
                frozen: frozen.collect(),
            });
            let placed = |token| Token { file: first.file, line: first.line, ..token };
            self.out.tokens.extend(expansion.into_iter().map(placed));
        }
        Ok(())
    }

    pub(super) fn place(&self) -> String {
        format!("{}:{}", self.out.files[self.place.0 as usize], self.place.1)
    }

    pub(super) fn name_file(&mut self, name: &str) -> u32 {
        let name = text::quotable(name);
        let known =
            self.out.files[FIRST_USER_FILE as usize..].iter().position(|known| *known == name);
        known.map(|index| FIRST_USER_FILE + index as u32).unwrap_or_else(|| {
            self.out.files.push(name);
            self.out.files.len() as u32 - 1
        })
    }

    pub(super) fn push(
        &mut self,
        tokens: Rc<[Token<'a>]>,
        file: u32,
        path: Option<PathBuf>,
    ) -> Result<()> {
        INCLUDE_DEPTH.check(self.open.len())?;
        // Skipping what an include guard leaves out takes little time, and no memory.
        let is_guarded = matches!(&tokens[..], [_, test, name, ..]
            if test.text == "ifndef" && self.macros.defined.contains_key(name.text));
        self.macros.spend(1 + tokens.len() / if is_guarded { 64 } else { 1 })?;
        self.open.push(OpenFile {
            tokens,
            at: 0,
            path,
            file,
            shift: 0,
            conditionals: self.conditionals.len(),
            is_repeat: false,
        });
        Ok(())
    }

    fn is_active(&self) -> bool {
        self.conditionals.last().is_none_or(|conditional| conditional.active)
    }

    /// The next token of running text, after obeying the directives before it.
    fn next(&mut self) -> Result<Option<Token<'a>>> {
        loop {
            let active = self.is_active();
            let Some(open) = self.open.last_mut() else { return Ok(None) };
            let Some(&token) = open.tokens.get(open.at) else {
                if self.conditionals.len() > open.conditionals {
                    return Err(source_error(
                        "an `#if` has no `#endif` before the end of the file",
                    ));
                }
                self.open.pop();
                continue;
            };
            open.at += 1;
            let (file, line) = (open.file, token.line.wrapping_add(open.shift));
            self.place = (file, line);
            if token.starts_line && token.text == "#" {
                let rest = open.tokens[open.at..].iter().take_while(|token| !token.starts_line);
                let rest: Vec<_> = rest.map(|&token| Token { file, line, ..token }).collect();
                open.at += rest.len();
                if let Some((name, operands)) = rest.split_first() {
                    self.directive(*name, operands)?;
                }
            } else if active && !open.is_repeat {
                return check_characters(&[token]).map(|()| Some(Token { file, line, ..token }));
            }
        }
    }

    pub(super) fn emit_directive(&mut self, text: String, role: Role) {
        let (before, (file, line)) = (self.out.tokens.len(), self.place);
        self.out.directives.push(Directive { before, file, line, text, role });
    }

    fn directive(&mut self, name: Token<'a>, operands: &[Token<'a>]) -> Result<()> {
        if self.is_active() && !matches!(name.text, "error" | "warning" | "pragma") {
            check_characters(&[&[name], operands].concat())?;
        }
        match name.text {
            "if" | "ifdef" | "ifndef" => {
                let decided = !self.is_active();
                self.conditionals.push(Conditional {
                    active: false,
                    decided,
                    tests_unknown_version: false,
                });
                self.branch(name, operands)
            }
            "elif" | "elifdef" | "elifndef" | "else" | "endif" => {
                if self.open.last().is_some_and(|open| open.conditionals == self.conditionals.len())
                {
                    return Err(source_error(format!("`#{}` has no `#if`", name.text)));
                }
                self.branch(name, operands)
            }
            _ if !self.is_active() => Ok(()),
            "define" => {
                let name = self.macros.define(operands, false)?;
                self.restate(name);
                Ok(())
            }
            "undef" => {
                let name =
                    operands.first().ok_or_else(|| source_error("`#undef` needs a name"))?.text;
                self.macros.defined.remove(name);
                self.restate(name);
                Ok(())
            }
            "include" | "include_next" => self.include(operands),
            "pragma" => {
                self.pragma(operands);
                Ok(())
            }
            "line" => self.renumber(operands),
            _ if name.kind == Kind::Number => self.renumber(&[&[name], operands].concat()),
            "warning" | "ident" => Ok(()),
            // Such an `#error` asks for a newer version of a library whose header is left out anyway.
            "error"
                if self
                    .conditionals
                    .iter()
                    .any(|conditional| conditional.tests_unknown_version) =>
            {
                Ok(())
            }
            "error" => Err(source_error(format!("#error {}", spell(operands)))),
            other => Err(source_error(format!("`#{other}` is no directive"))),
        }
    }

    /// Tells the compiler what the macro is now.
    fn restate(&mut self, name: &'a str) {
        let definition = self.macros.defined.get(name).filter(|named| !named.private);
        let definition = definition.map(|named| format!("#define {}", named.text));
        self.undefined.insert(name);
        self.emit_directive(format!("#undef {name}"), Role::Always);
        definition.into_iter().for_each(|text| self.emit_directive(text, Role::Always));
    }

    /// Defines a macro for each line, without telling the compiler. A name that is defined stays as it is.
    pub(super) fn define_privately(&mut self, lines: &str) -> Result<()> {
        let tokens = self.files.tokens(lines);
        let mut lines = tokens.chunk_by(|_, next| !next.starts_line);
        lines.try_for_each(|line| match self.macros.defined.contains_key(line[0].text) {
            true => Ok(()),
            false => self.macros.define(line, true).map(drop),
        })
    }

    fn pragma(&mut self, operands: &[Token<'a>]) {
        let texts: Vec<_> = operands.iter().map(|token| token.text).collect();
        let text = format!("#pragma {}", spell(operands));
        match texts[..] {
            ["once"] => {
                let path = self.open.last().and_then(|open| open.path.clone());
                self.once.extend(path.map(|path| real_path(&path, self.source).unwrap_or(path)));
            }
            // NVRTC has neither of these.
            ["push_macro", "(", name, ")"] => {
                let name = name.trim_matches('"');
                self.pushed.entry(name).or_default().push(self.macros.defined.get(name).cloned());
            }
            ["pop_macro", "(", name, ")"] => {
                let name = name.trim_matches('"');
                match self.pushed.get_mut(name).and_then(Vec::pop) {
                    Some(Some(earlier)) => _ = self.macros.defined.insert(name, earlier),
                    Some(None) if self.macros.defined.remove(name).is_some() => {}
                    _ => return,
                }
                self.restate(name);
            }
            ["pack", ..] => self.emit_directive(text, Role::Always),
            _ => self.emit_directive(text, Role::WithNextToken),
        }
    }

    fn renumber(&mut self, operands: &[Token<'a>]) -> Result<()> {
        let operands = self.macros.expanded(operands)?;
        let line = operands.first().and_then(|number| number.text.parse::<u32>().ok());
        let line = line.ok_or_else(|| source_error("`#line` needs a number"))?;
        let file = operands.get(1).map(|name| self.name_file(name.text.trim_matches('"')));
        if let Some(open) = self.open.last_mut() {
            open.shift = open.shift.wrapping_add(line).wrapping_sub(self.place.1).wrapping_sub(1);
            open.file = file.unwrap_or(open.file);
        }
        Ok(())
    }
}
